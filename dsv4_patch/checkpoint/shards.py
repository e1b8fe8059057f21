"""Reads the header of a safetensors file, and never its weights."""

import json
import struct
from pathlib import Path
from typing import Any, NamedTuple

# The format's own limit.
_LARGEST_HEADER = 100_000_000
_POINTER = b"version "


class BadShard(Exception):
    pass


class Header(NamedTuple):
    # Each one's `dtype`, `shape` and `data_offsets`, by its name.
    tensors: dict[str, Any]
    # The bytes that follow it.
    data_size: int

    def check_size(self) -> None:
        try:
            ends = (each["data_offsets"][1] for each in self.tensors.values())
            missing = max(ends, default=0) - self.data_size
        except (LookupError, TypeError):
            raise BadShard("has a damaged header") from None
        if missing > 0:
            raise BadShard(f"is cut off: its last {missing:,} bytes are missing")
        if missing < 0:
            raise BadShard(f"is {-missing:,} bytes longer than its header says")


def read_header(shard: Path) -> Header:
    try:
        size = shard.stat().st_size
        with shard.open("rb") as file:
            if (start := file.read(8)) == _POINTER:
                raise BadShard("is a Git LFS pointer, and not the weights")
            (length,) = struct.unpack("<Q", start.ljust(8, b"\0"))
            if length > _LARGEST_HEADER:
                raise BadShard("is not a safetensors file")
            if size < 8 + length:
                raise BadShard(f"is cut off inside its header, at {size:,} bytes")
            tensors = dict(json.loads(file.read(length)))
    except OSError as error:
        raise BadShard(f"cannot be read: {error.strerror}") from None
    except (ValueError, TypeError, RecursionError):
        raise BadShard("has a damaged header") from None
    tensors.pop("__metadata__", None)
    return Header(tensors, size - 8 - length)
