"""Thin commands. Each imports what is slow only when it runs, so that help is quick."""
