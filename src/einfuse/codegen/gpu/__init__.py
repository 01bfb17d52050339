"""Writes LLVM IR for NVIDIA GPUs."""
