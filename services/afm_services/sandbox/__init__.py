"""The sandbox service, which runs untrusted Python in nsjail."""
