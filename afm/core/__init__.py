"""The nouns that every part shares (tasks, trajectories, costs and errors), and the helpers that they need."""
