"""Writes a Plan as LLVM IR."""
