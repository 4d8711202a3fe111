"""Models behind OpenAI-style chat routes."""
