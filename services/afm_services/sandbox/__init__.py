"""Python in nsjail."""
