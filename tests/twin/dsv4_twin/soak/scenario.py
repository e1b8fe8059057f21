"""What a soak is asked to do, and what it reports."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Scenario:
    # The flags of `vllm serve`.
    flags: list[str]
    # A function in traffic.py, and its arguments.
    traffic: str
    arguments: dict = field(default_factory=dict)
    seed: int = 0
    kv_gib: float = 4
    # How many requests the clients keep open.
    clients: int = 24
    # The chance that a running request is refused a block, which preempts a request.
    refusals: float = 0
    # The chance that a step is followed by a prefix-cache reset that preempts every request.
    forced_resets: float = 0
    # The numbers of the requests whose KV transfer fails.
    failed_loads: list[str] = field(default_factory=list)
    # Where they fail: in V4's `mooncake` connector, in the `pool`'s connector, in that with its
    # `memcache` backend, or in a connector that reports the failed `blocks`.
    failing_in: str = "mooncake"
    # Each notice that a request's KV has been sent comes again a step later.
    repeats_notices: bool = False
    # With AscendStoreConnector: how many keys the pool holds, and the chance that a load fails.
    pool_keys: int | None = None
    pool_losses: float = 0
    # The patches to undo first.
    without: list[str] = field(default_factory=list)
    # These patches lose their declarations of edits to live objects, for the soak to notice.
    undeclared: list[str] = field(default_factory=list)
    checks_contracts: bool = False
    # Off when timing, since the stamps would push the scheduler's data out of the CPU's caches.
    checks_slots: bool = True


@dataclass
class Report:
    finished: int = 0
    aborted: int = 0
    preempted: int = 0
    # Requests that the recompute scheduler has sent back to a prefill node.
    sent_back: int = 0
    forced_resets: int = 0
    # Requests whose KV came from a prefill node or from the pool.
    loaded: int = 0
    # The blocks that a decode node has pulled.
    pulled_blocks: int = 0
    # The requests that ended with an error.
    errors: list[str] = field(default_factory=list)
    steps: int = 0
    overlapped_steps: int = 0
    drafted: int = 0
    accepted: int = 0
    hit_tokens: int = 0
    # Prompt tokens that were computed. One that is computed twice counts twice.
    prefilled: int = 0
    # For each request that had a first token, the `cached_tokens` that its client is told.
    cached_tokens: list[int] = field(default_factory=list)
    slots_read: int = 0
    most_at_once: int = 0
    most_usage: float = 0
    scheduler_seconds: float = 0
    look_up_seconds: float = 0
    # The size of each pool, without its null block.
    pool_blocks: list[int] = field(default_factory=list)
    resets_when_idle: bool = False
    # For each edit to a live object, the patches that are `overwritten` if other code replaces it.
    edits: dict[str, list[str]] = field(default_factory=dict)
    # With `checks_contracts`: each class that the prefix cache relies on, and what it lacks.
    unmet_contracts: dict[str, list[str]] = field(default_factory=dict)
    # The first fault of each kind: wrong KV, freed block, shared write, past the limit, wrong
    # reply, wrong save, undeclared edit, hang, crash, leak.
    faults: dict[str, str] = field(default_factory=dict)
