"""Our own array, with its tape."""
