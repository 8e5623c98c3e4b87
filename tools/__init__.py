"""The tools as plain typed functions, and the state machine and ledger of a run."""
