"""Task sets and data sets: the `tasks` stage, their stored forms, and exports."""
