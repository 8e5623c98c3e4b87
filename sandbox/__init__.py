"""The judge: workers, references, checks, timing, baselines and the CPU interpreter."""
