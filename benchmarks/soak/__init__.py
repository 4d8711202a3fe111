"""`make soak`. docs/reference/results.md describes it."""
