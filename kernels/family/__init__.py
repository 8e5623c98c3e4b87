"""The kernel family: configurations, what makes one feasible, and the source that it renders to."""
