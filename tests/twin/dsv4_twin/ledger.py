"""Counts the kernel launches and other events of this process's device ops."""

from collections import Counter, defaultdict

import torch

launches = Counter()
# The size of each kernel launch's arguments and results. A paged cache counts in full.
operand_bytes = Counter()
events = Counter()
# The discrete choices that ops made, such as experts, by kind. Kept only if `keeps_choices`.
choices = defaultdict(list)
keeps_choices = False


def launched(op, operands):
    launches[op] += 1
    tensors = (each for each in torch.utils._pytree.tree_leaves(operands) if torch.is_tensor(each))
    operand_bytes[op] += sum(tensor.nbytes for tensor in tensors)


def count(event, times):
    events[event] += times


def chose(kind, choice):
    if keeps_choices:
        choices[kind].append(choice)


def clear():
    for record in (launches, operand_bytes, events, choices):
        record.clear()
