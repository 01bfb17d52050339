"""What to compute: the graph, its shapes, and the notation that builds it."""
