"""Which kernel serves a call: a tuned one, a registered one, or the cost model's choice."""
