"""The ways to run a group of steps on a CPU."""
