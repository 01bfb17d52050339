"""The builder of LLVM IR, and the numbers that it computes with."""
