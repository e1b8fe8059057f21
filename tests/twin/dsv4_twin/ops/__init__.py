"""The device ops in plain PyTorch, written from the kernels' contracts for A2 and A3.

They store, leave unwritten and refuse what the kernels do. Nothing here knows a release.
"""
