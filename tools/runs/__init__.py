"""A run: its ledger, the rules that fold the ledger into a state, and the judge's part in moving it."""
