"""Measurements of the knowledge repository itself, which `vibegemm knowledge trial` runs."""
