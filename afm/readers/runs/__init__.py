"""Reads the teacher runs that a team already has: message logs, smolagents' memory, and AFM's SFT files."""

from afm.readers.row import BadRow
from afm.readers.runs.files import RunLayout, read_runs

__all__ = ["BadRow", "RunLayout", "read_runs"]
