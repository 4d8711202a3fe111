"""Each module is one `make bench-NAME`. docs/results.md has the figures."""
