"""Metrics, intervals and the gate's decision, as pure functions."""
