"""The rollout service, which the agent service's processes also serve."""
