"""From tasks and a teacher to a data set of trajectories."""
