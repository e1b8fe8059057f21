"""An op that leaves the target's streams in a buffer.

Written in traced code, the copy would be functionalised into one of the whole buffer at every
step. Passing `merged` through the op keeps a compiler from dropping it as dead.
"""

from typing import Any

import torch

# A worker has one target model.
_buffer: Any = None


def keep_streams_in(buffer: Any) -> Any:
    global _buffer
    _buffer = buffer
    return torch.ops.dsv4_patch.keep_streams


def _keep_streams(streams: Any, merged: Any) -> Any:
    # Under FlashComm1, each rank has only its share of the tokens.
    whole = torch.ops.vllm.maybe_all_gather_and_maybe_unpad(streams.flatten(1), True)
    _buffer[: len(whole)].copy_(whole)
    return merged.clone()


_library = torch.library.Library("dsv4_patch", "FRAGMENT")
_library.define("keep_streams(Tensor streams, Tensor merged) -> Tensor")
_library.impl("keep_streams", _keep_streams, "CompositeExplicitAutograd")
_library.impl("keep_streams", lambda streams, merged: torch.empty_like(merged), "Meta")
