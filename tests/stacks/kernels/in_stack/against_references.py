"""Runs each kernel beside its reference at the real widths, and prints how they disagree."""

import os
import sys

import torch

from dsv4_twin.triton_device import plug_in

plug_in()

from dsv4_patch.kernels.catalogue import KERNELS  # noqa: E402
from dsv4_patch.kernels.comparison import disagreement  # noqa: E402
from dsv4_patch.kernels.launch import load_from  # noqa: E402
from dsv4_patch.kernels.package import Build, installed_package  # noqa: E402
from dsv4_patch.kernels.setting import FLASH, PRO, Examples  # noqa: E402
from dsv4_twin import ledger  # noqa: E402

if os.environ.get("TRITON_INTERPRET"):
    from dsv4_twin.triton_device.interpreter import interpret

    interpret()

load_from(installed_package(Build.here("A2")))

ONE, ODD, LARGE = map(int, sys.argv[1:])
# With 16 ranks, a token's heads and an expert's width fill only part of a tile.
ONE_OF_16_RANKS = FLASH._replace(heads=4, expert_width=128, is_paged=True)
CASES = ((FLASH, ONE), (PRO, ODD), (ONE_OF_16_RANKS, ODD), (FLASH._replace(heads=8), LARGE))
GUARD = 4096


def guarded(tensor):
    """Returns poisoned memory, and a copy of the tensor in the middle of it."""
    poison = torch.nan if tensor.is_floating_point() else 99
    size = tensor.untyped_storage().nbytes() // tensor.element_size()
    memory = torch.full((size + 2 * GUARD,), poison, dtype=tensor.dtype)
    return memory, memory.as_strided(tensor.shape, tensor.stride(), GUARD).copy_(tensor)


def outcome(run, arguments):
    """Returns the results of `run`, and all the memory in and around its arguments."""
    arguments, memories = list(arguments), []
    for index, each in enumerate(arguments):
        if torch.is_tensor(each):
            memory, arguments[index] = guarded(each)
            memories.append(memory)
    results = [
        each for each in torch.utils._pytree.tree_leaves(run(*arguments)) if each is not None
    ]
    return [tensor.nan_to_num(-77) for tensor in (*results, *memories)]


def with_nan_in_padding(arguments):
    """Fills padding tokens with NaN, since a server never initialises them."""
    rows, *rest = arguments
    for slots in (each for each in rest if getattr(each, "dtype", None) == torch.int32):
        rows[(slots < 0).any(dim=1)] = torch.nan
    return arguments


# This makes torch.empty fill its result with NaN.
torch.use_deterministic_algorithms(True)
for name, kernel in KERNELS.items():
    problems = []
    for setting, tokens in CASES:
        arguments = with_nan_in_padding(kernel.reference.example(Examples(setting, tokens, "cpu")))
        found, expected = (outcome(run, arguments) for run in (kernel.op, kernel.reference.run))
        if problem := disagreement(found, expected, strictness=2):
            problems.append(f"{tokens} tokens of {setting}: {problem}")
    print(name, "->", "; ".join(problems) or "agrees", flush=True)
print("compiled ->", ledger.events["kernels compiled"])
