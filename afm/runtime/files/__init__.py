"""Files that are written atomically, and artifacts' files as streams."""
