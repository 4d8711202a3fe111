"""The reward service and its verifiers."""
