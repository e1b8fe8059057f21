"""The block sizes that a release's MTP proposer can work with."""

from collections.abc import Iterator

from dsv4_patch.overlay.source import Upstream

_PROPOSER = "vllm_ascend.spec_decode.llm_base_proposer"
_ASSUMED_SIZE = 128


def block_obstacles(upstream: Upstream, drafts: int, block_size: int) -> Iterator[str]:
    """Before 0.23.0rc1, each draft after the first finds its slot as if blocks had 128 rows."""
    is_other_size = drafts > 1 and block_size != _ASSUMED_SIZE
    if is_other_size and f" block_size = {_ASSUMED_SIZE}\n" in upstream.text(_PROPOSER):
        yield (
            f"at block size {block_size}, this release writes each draft after the first to the "
            f"wrong KV block: use --block-size {_ASSUMED_SIZE}, or one draft"
        )
