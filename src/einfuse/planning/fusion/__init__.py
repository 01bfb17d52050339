"""Decides which steps share a stage."""
