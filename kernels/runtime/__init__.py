"""Compiling a candidate with NVRTC and launching it through the driver."""
