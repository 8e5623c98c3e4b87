"""The one cost model, shared by trajectories, the tuner and the dispatcher."""
