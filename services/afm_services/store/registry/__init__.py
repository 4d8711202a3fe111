"""The model registry: numbered versions, and the aliases that point to them."""
