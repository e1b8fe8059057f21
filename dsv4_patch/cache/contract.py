"""What the prefix cache needs from a release's KV cache managers, and from its requests.

`patches/kv_cache/` has one adapter for each generation of those managers. A test checks each
stack's real classes against this contract.
"""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from dsv4_patch.cache.copies import Copy
from dsv4_patch.cache.eviction_queue import Block, EvictionQueue
from dsv4_patch.cache.prefix_index import BlockTables, CompressedGroup, Hit


class CachedRequest(Protocol):
    """The fields of vllm's Request that the prefix cache reads."""

    request_id: str
    # A chained hash for each full block. The list grows with the reply.
    block_hashes: list[bytes]
    num_prompt_tokens: int
    # The prompt and the verified output.
    all_token_ids: Sequence[int]
    num_tokens: int
    # With async scheduling, this includes speculative tokens that are not verified yet.
    num_computed_tokens: int


class CopySource(NamedTuple):
    """A block that a copy will read, and the queue of its pool."""

    queue: EvictionQueue
    block: Block


class Managers(Protocol):
    """An engine's KV cache managers. They still allocate blocks and count references."""

    # C4, then C128.
    groups: tuple[CompressedGroup, CompressedGroup]
    tokens_per_hash: int

    def block_tables(self, request: CachedRequest) -> BlockTables:
        """Returns the blocks that the request holds in each of `groups`."""

    def take_snapshot(
        self, request: CachedRequest, boundary: int, is_important: bool
    ) -> tuple[Block, ...] | None:
        """Does for one request what `prefix_index.TakeSnapshot` describes."""

    def shared_tables(self, hit: Hit) -> tuple[list[Block], ...]:
        """Returns the blocks that vllm is to give a request with this hit, in every KV group."""

    def copy_sources(self, hit: Hit) -> list[CopySource]:
        """Returns the blocks that `restore` will copy from."""

    def restore(self, request: CachedRequest, hit: Hit) -> None:
        """Queues the copies that give an allocated request the rest of its hit."""

    def take_copies(self) -> list[Copy]:
        """Returns the queued copies. The workers must make them before the next step."""
