"""Backups, copies and retention."""
