"""Specs, CUDA sources, patches, the cost model, compilation and launch, the registry and the ops."""
