"""The recipe: a manifest of kind AgentPipeline."""
