"""Runs a Program on operands."""
