"""Adapters for other libraries' arrays. Each is imported only once such an array is seen."""
