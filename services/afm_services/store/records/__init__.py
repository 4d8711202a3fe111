"""What is kept as rows: trajectories, requests, metrics, budgets, recordings and routes."""
