"""Killable worker processes, here or on a cluster, in which everything untrusted runs."""
