"""The two things that run a candidate, a GPU and the CPU interpreter, and the library baseline."""
