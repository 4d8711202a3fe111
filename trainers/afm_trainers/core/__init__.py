"""What every stage shares: the run, scoring, plugins, and stopping and resuming."""
