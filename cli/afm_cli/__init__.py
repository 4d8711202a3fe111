"""The afm command. Its modules are private."""

__all__: list[str] = []
