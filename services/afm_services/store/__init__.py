"""Trajectories, artifacts and the registry."""
