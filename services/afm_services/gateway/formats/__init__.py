"""Translates between the wire formats of the routes to a model and the agent service's records. It calls no service."""
