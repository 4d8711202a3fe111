"""The service that products call."""
