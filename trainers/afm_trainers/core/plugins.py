"""Finds the plugin that a recipe's field names among the installed entry points."""

from importlib.metadata import entry_points
from typing import Any

from afm.core.errors import InvalidInput


def find_plugin(group: str, name: str, field: str) -> Any:
    installed = entry_points(group=group)
    if name not in installed.names:
        raise InvalidInput(f"{field}: {name!r} is not installed; there are: {', '.join(sorted(installed.names))}")
    return installed[name].load()
