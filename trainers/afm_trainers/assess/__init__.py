"""Measures one model, or two, on a task file."""
