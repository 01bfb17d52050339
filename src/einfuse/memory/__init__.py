"""Memory that belongs to others, and our own: how it is laid out, borrowed and lent."""
