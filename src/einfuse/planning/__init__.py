"""How to compute it: order, fusion and loops. Pure functions of shapes and a Target."""
