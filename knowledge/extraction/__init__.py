"""Making the corpus: reading CUTLASS, and our own curated texts, into records."""
