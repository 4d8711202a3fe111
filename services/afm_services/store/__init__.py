"""The store, which keeps trajectories, artifacts, the model registry, API keys and the job ledger."""
