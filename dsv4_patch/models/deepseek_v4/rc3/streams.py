"""A custom op that copies the target model's residual streams to a buffer.

The copy needs an op of its own. In traced code, torch.compile would turn it into a copy of the
whole buffer at every step. The op takes and returns `merged`, so that the compiler cannot remove
the call as dead code.
"""

from collections.abc import Callable

import torch

_Gather = Callable[[torch.Tensor], torch.Tensor]

# A worker process has only one target model.
_buffer: torch.Tensor
_gather: _Gather


def keep_streams_in(buffer: torch.Tensor, gather: _Gather) -> Callable[..., torch.Tensor]:
    """Returns the op `keep_streams(streams, merged)`, which from now on writes to `buffer`.

    `gather` turns this rank's share of the tokens into all of the step's tokens.
    """
    global _buffer, _gather
    _buffer, _gather = buffer, gather
    op: Callable[..., torch.Tensor] = torch.ops.dsv4_patch.keep_streams
    return op


def _keep_streams(streams: torch.Tensor, merged: torch.Tensor) -> torch.Tensor:
    whole = _gather(streams.flatten(1))
    _buffer[: len(whole)].copy_(whole)
    return merged.clone()


_library = torch.library.Library("dsv4_patch", "FRAGMENT")
_library.define("keep_streams(Tensor streams, Tensor merged) -> Tensor")
_library.impl("keep_streams", _keep_streams, "CompositeExplicitAutograd")
_library.impl("keep_streams", lambda streams, merged: torch.empty_like(merged), "Meta")
