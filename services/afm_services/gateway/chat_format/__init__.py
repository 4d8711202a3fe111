"""Translates between OpenAI's chat completions and the agent service's records. It calls no service."""
