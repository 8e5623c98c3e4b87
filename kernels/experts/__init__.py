"""Grouped GEMM and mixtures of experts: products whose groups of rows are known only on the device."""
