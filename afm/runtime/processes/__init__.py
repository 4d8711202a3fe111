"""A pool of processes for work that foreign input can hang."""
