"""Runs upstream's own Triton kernels on CPU tensors, one program after another."""
