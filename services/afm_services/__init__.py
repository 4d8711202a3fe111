"""The services, one package each. Private: programs reach them through afm.v1."""

__all__: list[str] = []
