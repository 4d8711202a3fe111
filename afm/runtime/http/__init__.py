"""HTTP calls to providers, and how they fail."""
