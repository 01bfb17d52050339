"""From a Program to steps: loops over labels, with products split into pairs."""
