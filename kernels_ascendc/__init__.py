"""Fused Triton-Ascend kernels, one a folder, and their op packages. It ships as dsv4_patch.kernels.

A folder's `kernel.py` has the source and its host function `run`. Its `reference.py` has the same
`run` in plain torch, and `example`, which makes arguments for either.
"""
