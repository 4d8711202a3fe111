"""Runs a training stage on several ranks, through Ray Train. Only this package and RL's rollout workers import Ray."""
