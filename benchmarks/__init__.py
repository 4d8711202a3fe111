"""Each module is one `make bench-NAME`. docs/reference/results.md has the results."""
