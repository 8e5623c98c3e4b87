"""Benchmarks of the public ops beside PyTorch's library calls, eager PyTorch and torch.compile."""
