"""Wires the services into this process, or connects to those that are running."""
