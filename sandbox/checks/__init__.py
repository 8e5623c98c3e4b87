"""What a right answer is, and the trials that ask for it. Written once, for NumPy and CuPy alike."""
