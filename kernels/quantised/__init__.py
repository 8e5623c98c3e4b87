"""The quantised GEMMs: FP8 and int8 operands with scales, and 4-bit weights."""
