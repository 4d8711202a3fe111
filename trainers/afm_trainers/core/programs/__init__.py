"""A team's own agent in place of the agent loop: what it is given, where it runs, and what its ending means."""
