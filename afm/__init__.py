"""The library under afm-platform. Programs may rely on `afm.v1`; every other module is private."""

__all__ = ["v1"]
