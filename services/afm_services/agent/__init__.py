"""The agent service, which answers a product's questions by running episodes."""
