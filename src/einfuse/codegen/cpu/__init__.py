"""Emits a Plan for a CPU."""
