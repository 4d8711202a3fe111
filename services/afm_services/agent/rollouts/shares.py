"""Shares something that a replica has only so much of between projects, so that no one of them can take it all."""

from collections import Counter


def has_room(held: Counter[str], project: str, most: int) -> bool:
    """A project takes more only while it holds less than is still free. So alone it gets half."""
    return held[project] < most - held.total()
