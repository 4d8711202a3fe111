"""Search over local corpora."""
