"""Records, compatibility graphs, cliques and trajectories."""
