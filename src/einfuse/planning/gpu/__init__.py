"""The ways to run a group of steps on a GPU. The steps, their fusion and the Plan are a CPU's."""
