"""Causal depthwise convolutions: on their own, and in the epilogue of a projection."""
