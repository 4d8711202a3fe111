"""The service that runs a team's own tools."""
