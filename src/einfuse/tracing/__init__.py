"""Runs the body of a fused function on stand-ins, which put their work off until a value is needed."""
