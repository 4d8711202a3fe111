"""The stages of a recipe. Private: programs reach them through recipes and the afm command."""

__all__: list[str] = []
