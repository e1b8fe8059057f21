"""Reads the headers of a checkpoint's safetensors files, and never their weights."""

import json
import os
import re
import struct
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from dsv4_patch.checkpoint.errors import (
    BadFile,
    CheckpointError,
    MissingShards,
    MissingTensors,
    NoShards,
)

# The format's own limit.
_LARGEST_HEADER = 100_000_000
_LFS_POINTER = b"version "
_NUMBERED = re.compile(r"(.*-)(\d{1,5})(-of-(\d{1,5})\.safetensors)")

# Each tensor's `dtype`, `shape` and `data_offsets`, by its name.
Tensors = dict[str, dict[str, Any]]


class Shards(NamedTuple):
    # The files that the index lists or, without an index, that the files' numbers imply.
    expected: list[str]
    tensors: Tensors
    errors: list[CheckpointError]


def read_shards(folder: Path, index: Mapping[str, str]) -> Shards:
    """Reads every shard's header. `index` gives each tensor's file, and may be empty."""
    present = {each.name for each in folder.glob("*.safetensors")}
    expected = set(index.values()) or _with_missing_numbers(present)
    missing = {name for name in expected if not os.path.exists(folder / name)}
    errors: list[CheckpointError] = []
    if not expected:
        errors.append(NoShards(folder))
    if missing:
        errors.append(MissingShards(missing, len(expected)))
    tensors: Tensors = {}
    intact = set()
    # vllm ignores ModelSlim's index, so it also loads a file that the index does not list.
    for name in sorted((expected | present) - missing):
        try:
            tensors |= read_header(folder / name)
            intact.add(name)
        except BadFile as error:
            if name in expected:
                errors.append(error)
    if lost := {name for name, shard in index.items() if shard in intact and name not in tensors}:
        errors.append(MissingTensors(lost))
    return Shards(sorted(expected), tensors, errors)


def read_header(shard: Path) -> Tensors:
    """Raises BadFile unless the file is exactly as long as its header says."""
    try:
        size = shard.stat().st_size
        with shard.open("rb") as file:
            if (start := file.read(8)) == _LFS_POINTER:
                raise BadFile(shard.name, "is a Git LFS pointer, and not the weights")
            (length,) = struct.unpack("<Q", start.ljust(8, b"\0"))
            if length > _LARGEST_HEADER:
                raise BadFile(shard.name, "is not a safetensors file")
            if size < 8 + length:
                raise BadFile(shard.name, f"is cut off inside its header, at {size:,} bytes")
            tensors = {**json.loads(file.read(length))}
        tensors.pop("__metadata__", None)
        data_size = max((each["data_offsets"][1] for each in tensors.values()), default=0)
        missing = 8 + length + data_size - size
    except OSError as error:
        raise BadFile(shard.name, f"cannot be read: {error.strerror}") from None
    except (ValueError, TypeError, LookupError, RecursionError):
        raise BadFile(shard.name, "has a damaged header") from None
    if missing > 0:
        raise BadFile(shard.name, f"is cut off: its last {missing:,} bytes are missing")
    if missing < 0:
        raise BadFile(shard.name, f"is {-missing:,} bytes longer than its header says")
    return tensors


def _with_missing_numbers(names: set[str]) -> set[str]:
    """Adds the files that names such as `model-00001-of-00046.safetensors` imply."""
    complete = set(names)
    numbered = filter(None, map(_NUMBERED.fullmatch, names))
    for start, width, end, total in {(m[1], len(m[2]), m[3], int(m[4])) for m in numbered}:
        first = 0 if f"{start}{0:0{width}}{end}" in names else 1
        complete.update(f"{start}{n:0{width}}{end}" for n in range(first, total + first))
    return complete
