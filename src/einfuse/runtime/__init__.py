"""Turns IR into running code: the JIT, its caches, and the thread pool."""
