"""The model service and its embedded engine."""
