"""The library under afm-platform. Programs may rely on `afm.sdk` and `afm.v1`; every other module is private."""

__all__ = ["sdk", "v1"]
