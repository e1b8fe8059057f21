"""Fused kernels in Triton-Ascend, and their op packages. This ships as `dsv4_patch.kernels`.

Each kernel has a folder with two files. `kernel.py` has the Triton source, and the host function
`run`. `reference.py` has the same `run` in plain torch, and `example`, which makes its arguments.

V4's hyper-connections (`hc`) keep four residual streams per token, where most models keep one.
"""
