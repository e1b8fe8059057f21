"""What a soak is asked to do, and what it reports."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Scenario:
    # As for `vllm serve`.
    flags: list[str]
    # A function in traffic.py, and its arguments.
    traffic: str
    arguments: dict = field(default_factory=dict)
    seed: int = 0
    kv_gib: float = 4
    # How many requests the clients keep open.
    clients: int = 24
    # The chance that a running request is refused a block, and so that one is preempted.
    refusals: float = 0
    # The chance that a step is followed by a prefix-cache reset that preempts every request.
    forced_resets: float = 0
    # The numbers of the requests whose KV transfer fails.
    failed_loads: list[str] = field(default_factory=list)
    # Where: in V4's `mooncake` connector, in the `pool`'s, in that with `memcache`, or in one
    # that reports the `blocks`.
    failing_in: str = "mooncake"
    # Each notice that a request's KV has been sent comes again a step later.
    repeats_notices: bool = False
    # Patches to take back first.
    without: list[str] = field(default_factory=list)
    # Off when timing, as the ledger would push the scheduler's data out of the CPU's caches.
    checks_rows: bool = True


@dataclass
class Report:
    finished: int = 0
    aborted: int = 0
    preempted: int = 0
    forced_resets: int = 0
    # Requests whose prompt's KV came from a prefill node.
    loaded: int = 0
    # Those that ended with an error.
    errors: list[str] = field(default_factory=list)
    steps: int = 0
    overlapped_steps: int = 0
    drafted: int = 0
    accepted: int = 0
    hit_tokens: int = 0
    # Prompt tokens that were computed, as often as they were.
    prefilled: int = 0
    # For each request that had a first token, the `cached_tokens` that its client is told.
    cached_tokens: list[int] = field(default_factory=list)
    rows_read: int = 0
    most_at_once: int = 0
    most_usage: float = 0
    scheduler_seconds: float = 0
    look_up_seconds: float = 0
    # In the order of the groups, less the null block.
    pool_blocks: list[int] = field(default_factory=list)
    resets_when_idle: bool = False
    # The first of each kind: wrong row, freed block, shared write, past the limit, wrong reply,
    # wrong save, hang, crash, leak.
    faults: dict[str, str] = field(default_factory=dict)
