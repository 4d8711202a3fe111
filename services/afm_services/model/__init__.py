"""The model service and its back ends."""
