"""Search over local corpora and the web."""
