"""From a group of steps to a stage: where values lie, the blocks, and what those cost."""
