"""Tries the prefix cache on a scratch scheduler, with a ledger in place of the device's memory."""

import pickle
from collections import defaultdict
from math import ceil

from dsv4_patch.cache.copies import BlockCopy, copies_for
from dsv4_patch.cache.prefix_index import ALIGNMENT
from dsv4_patch.patches._adapters.kv_cache import BlockIds, is_sliding_window, tokens_per_block
from dsv4_patch.patches._adapters.scheduler import (
    EngineCore,
    Request,
    Scheduler,
    SchedulerOutput,
    vllms_block_copies,
)
from dsv4_patch.patches.kv_cache._paged_managers import paged_managers, tokens_read_again
from dsv4_patch.patches.kv_cache._prefix_edits import PrefixCacheEdits
from dsv4_patch.patches.kv_cache._prefix_wiring import install_prefix_cache
from dsv4_patch.patches.kv_cache._scratch import one_token_each, scratch_request, scratch_scheduler

# Each prompt, and the hit that it must get. The second forks inside a block of the first, and goes
# on to write there. The third reads what it would have overwritten.
_PROMPTS = (
    ([1] * 900, 0),
    ([1] * 650 + [2] * 200, 640),
    ([1] * 900, 896),
)
# Enough for a prompt and its reply, and for frees that wait for a later step.
_STEPS_PER_PROMPT = 6


class _Fault(Exception):
    pass


def probe_prefix_cache(core: EngineCore, edits: PrefixCacheEdits) -> str | None:
    """Says what goes wrong when prompts hit inside blocks, or returns None."""
    scheduler = scratch_scheduler(core, sum(len(prompt) for prompt, _ in _PROMPTS))
    cache = install_prefix_cache(scheduler, paged_managers(scheduler, edits), edits)
    pool, ledger = scheduler.kv_cache_manager.block_pool, _Ledger(scheduler)
    free_blocks = pool.get_num_free_blocks()
    try:
        for number, (prompt, hit) in enumerate(_PROMPTS):
            _serve(scheduler, ledger, scratch_request(core, f"prefix-{number}", prompt), hit)
    except _Fault as fault:
        return str(fault)
    if not cache.is_idle:
        return "the cache does not hear that a request has ended"
    if kept := free_blocks - pool.get_num_free_blocks():
        return f"{kept} blocks are still held after every request has ended"
    return None


def _serve(scheduler: Scheduler, ledger: "_Ledger", request: Request, hit: int) -> None:
    scheduler.add_request(request)
    for _ in range(_STEPS_PER_PROMPT):
        step = scheduler.schedule()
        # A step is pickled on its way to the workers.
        ledger.make_copies(pickle.loads(pickle.dumps(step)))
        for admitted in step.scheduled_new_reqs:
            if admitted.num_computed_tokens != hit:
                raise _Fault(f"a hit has {admitted.num_computed_tokens} tokens, and not {hit}")
            ledger.prefill(request, admitted.block_ids, hit)
        scheduler.update_from_output(step, one_token_each(step))
    if not request.is_finished():
        raise _Fault("a request does not end")


class _Ledger:
    """For each block, the tokens whose KV it holds, by their group and position."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._groups = scheduler.kv_cache_config.kv_cache_groups
        self._managers = scheduler.kv_cache_manager.coordinator.single_type_managers
        self._held: dict[int, dict[tuple[int, int], int]] = defaultdict(dict)
        # The null block, and the blocks whose entries other requests may hit.
        self._shared = {0}

    def make_copies(self, step: SchedulerOutput) -> None:
        """Does what a worker does before a step, in the same order."""
        for copy in copies_for(step):
            assert isinstance(copy, BlockCopy), copy
            self._held[copy.destination] = dict(self._held[copy.source])
        for block in step.new_block_ids_to_zero or ():
            self._held[block].clear()
        for source, destination in vllms_block_copies(step):
            self._held[destination] = dict(self._held[source])

    def prefill(self, request: Request, tables: BlockIds, hit: int) -> None:
        """Writes the prompt's tokens after its hit, and checks those that they attend to."""
        prompt = request.prompt_token_ids
        for group, table in enumerate(tables):
            span = tokens_per_block(self._managers[group])
            for position in self._positions(group, hit, len(prompt)):
                block = table[position // span]
                held = self._held[block]
                if position < hit:
                    if held.get((group, position)) != prompt[position]:
                        raise _Fault(f"a hit lacks the KV of token {position} in group {group}")
                elif block in self._shared:
                    raise _Fault(f"a request writes to a shared block of group {group}")
                else:
                    held[group, position] = prompt[position]
            if not is_sliding_window(self._managers[group]):
                self._shared.update(table[: ceil(len(prompt) // ALIGNMENT * ALIGNMENT / span)])

    def _positions(self, group: int, hit: int, end: int) -> range:
        """Returns the positions that a prefill reads or writes in a group."""
        manager = self._managers[group]
        if is_sliding_window(manager):
            read_again = tokens_read_again(manager, self._groups[group].layer_names)
            return range(max(0, hit - read_again), end)
        # Both kinds of compressor have an entry that ends at each boundary.
        return range(ALIGNMENT - 1, end, ALIGNMENT)
