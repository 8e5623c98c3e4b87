"""A candidate: one CUDA text whose launch is stated as data in a header comment."""
