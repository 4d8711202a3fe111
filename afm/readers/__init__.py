"""Reads the files that users bring: tasks and corpora."""
