"""Runs the body of a fused function on tracers, to record what it does as a Program."""
