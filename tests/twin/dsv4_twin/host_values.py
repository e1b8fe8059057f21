"""Tells the tensors that are on the host from those on the device, which here are on the CPU too.

The only ones that a forward pass reads are the numbers of tokens of each data-parallel engine.
"""

from dataclasses import fields

import torch
from torch.utils._pytree import tree_leaves

# Those of the latest step.
_token_counts = []


class HostValues:
    """Those numbers, and all that has been computed from them alone."""

    def __init__(self):
        self._derived = []

    def are_all(self, arguments):
        tensors = list(filter(torch.is_tensor, tree_leaves(arguments)))
        known = {_storage(each) for each in (*_token_counts, *self._derived)}
        return bool(tensors) and all(_storage(each) in known for each in tensors)

    def add(self, results):
        self._derived += filter(torch.is_tensor, tree_leaves(results))


def watch_token_counts():
    from vllm.forward_context import DPMetadata

    make = DPMetadata.make

    def note_and_make(config, tokens, counts, *args, **kwargs):
        _token_counts[:] = [counts]
        metadata = make(config, tokens, counts, *args, **kwargs)
        values = (getattr(metadata, each.name) for each in fields(metadata))
        _token_counts.extend(filter(torch.is_tensor, values))
        return metadata

    DPMetadata.make = staticmethod(note_and_make)


def _storage(tensor):
    return tensor.untyped_storage().data_ptr()
