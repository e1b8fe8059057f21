"""A worker that keeps stamps in place of a KV cache.

vllm-ascend's own worker builds the model and reports its KV cache groups. Only the steps are ours.
"""

import re
from copy import copy as shallow_copy
from dataclasses import dataclass, field
from unittest import mock

import numpy as np
from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader
from vllm.v1.outputs import EMPTY_MODEL_RUNNER_OUTPUT, DraftTokenIds
from vllm_ascend.worker.worker import NPUWorker

from dsv4_patch.cache.copies import BlockCopy, copies_for
from dsv4_twin.scripted_worker import ScriptedWorker, runner_output
from dsv4_twin.soak.layerwise_pool import LayerwiseTransfers
from dsv4_twin.soak.pool import PoolTransfers, uses_the_pool
from dsv4_twin.soak.slots import Group, Pool, Rings, stamps
from dsv4_twin.soak.transfers import Transfers

_WRONG_DRAFT = 1


@dataclass
class _Sequence:
    tokens: np.ndarray
    prompt_length: int
    # How many of the tokens the engine has been given so far.
    known: int
    ring: int | None
    salt: int
    tables: list[np.ndarray] = field(default_factory=list)
    is_spoilt: bool = False

    def __post_init__(self):
        self.stamps = stamps(self.tokens, before=self.salt)

    def spoil(self):
        """A request computes wrong KV from a failed load. It must end with an error."""
        self.is_spoilt, self.stamps = True, ~self.stamps

    def take_blocks(self, new, replaces):
        old = [[]] * len(new) if replaces else self.tables
        self.tables = [np.concatenate(each).astype(int) for each in zip(old, new, strict=True)]

    def stamps_with(self, right, wrong):
        """Returns the stamps of `right` tokens, and then of `wrong` draft tokens."""
        if not wrong:
            return self.stamps
        drafts = stamps(np.full(wrong, _WRONG_DRAFT), right, self.stamps[right - 1])
        return np.concatenate((self.stamps[:right], drafts))


def _load_zeros(loader, model, config):
    """Random weights take half a second to make, and the soak computes nothing with them."""
    for weight in model.parameters():
        weight.data.zero_()


class LedgerWorker(NPUWorker):
    # The soak sets these directly, since the worker is in its process.
    scenario = report = asks = holders = None

    def determine_available_memory(self):
        return int(self.scenario.kv_gib * 2**30)

    compile_or_warm_up_model = ScriptedWorker.compile_or_warm_up_model

    def initialize_from_config(self, plan):
        self._caches = [self._describe(group) for group in plan.kv_cache_groups]
        self._pools = [Pool(plan.num_blocks)] * len(self._caches)
        if all(cache.kind == "entries" for cache in self._caches):
            self._pools = [Pool(blocks) for blocks in self._blocks_in_real_tensors(plan)]
            max_decode_tokens = self.model_runner.decode_threshold
            self._rings = Rings(self.scheduler_config.max_num_seqs, max_decode_tokens)
        given = (self.vllm_config, self.scenario, self.report)
        if uses_the_pool(self.vllm_config):
            self.cache_config.hash_block_size = getattr(plan, "hash_block_size", None)
            options = self.vllm_config.kv_transfer_config.kv_connector_extra_config
            kind = LayerwiseTransfers if options.get("use_layerwise") else PoolTransfers
            self._transfers = kind(*given, plan, self._pools[0], lambda *args: self.holders(*args))
        else:
            self._transfers = Transfers(*given)
        self._sequences, self._rng = {}, np.random.default_rng(self.scenario.seed)

    def load_model(self):
        with mock.patch.object(DummyModelLoader, "load_weights", _load_zeros):
            super().load_model()
        # The engine is about to lower the block size to that of the smallest group.
        self._entries_per_block = self.cache_config.block_size

    def _describe(self, group):
        name = group.layer_names[0]
        slots = getattr(group, "block_size", None) or group.kv_cache_spec.block_size
        if "swa_cache" in name:
            return Group("window", 1, slots)
        ratio = self.model_config.hf_config.compress_ratios[int(re.search(r"\d+", name)[0])]
        if "state_cache" in name:
            return Group("state", ratio, slots)
        return Group("entries", ratio, self._entries_per_block)

    def _blocks_in_real_tensors(self, plan):
        """Counts the blocks in the tensors that the runner would make, so an overrun fails."""
        runner = self.model_runner
        runner.kv_cache_config, runner.device = plan, "meta"
        runner.initialize_attn_backend(plan)
        tensors = runner._reshape_kv_cache_tensors(plan, runner._allocate_kv_cache_tensors(plan))
        groups = (group.layer_names for group in plan.kv_cache_groups)
        return [min(len(each) for name in names for each in tensors[name]) for names in groups]

    def execute_model(self, step):
        for name in step.finished_req_ids:
            self._sequences.pop(name, None)
        self._make_copies(step)
        failed = self._transfers.start(step)
        if not step.total_num_scheduled_tokens:
            self._notices = self._transfers.end(step)
            return self._with_notices(shallow_copy(EMPTY_MODEL_RUNNER_OUTPUT))
        self._sampled, spans = {}, []
        for name, computed in self._update(step):
            if name in failed:
                self._sequences[name].spoil()
            drafts = len(step.scheduled_spec_decode_tokens.get(name, ()))
            spans.append(self._run(name, computed, step.num_scheduled_tokens[name], drafts))
        if self.scenario.checks_slots:
            # A layer writes every request's slots before it reads any.
            for span in spans:
                self._write(*span)
            for span in spans:
                self._read(*span)
        self._notices = self._transfers.end(step)
        return None

    def _with_notices(self, output):
        output.kv_connector_output = self._notices
        return output

    def _make_copies(self, step):
        for source, destination in getattr(step, "kv_cache_block_copies", None) or ():
            self._pools[0].copy(source, destination)
        for copy in copies_for(step):
            if isinstance(copy, BlockCopy):
                self._pools[copy.group].copy(copy.source, copy.destination)
            elif copy.is_restore:
                snapshot = self._pools[0].get_snapshot(copy.blocks)
                self._rings.restore(copy.ring, copy.boundary, snapshot)
            else:
                snapshot = self._rings.snapshot(copy.ring, copy.boundary)
                self._pools[0].put_snapshot(copy.blocks, snapshot)

    def _update(self, step):
        for new in step.scheduled_new_reqs:
            # The V2 runner is sent a preempted request as a new one.
            known = len(getattr(new, "prefill_token_ids", None) or new.prompt_token_ids)
            ring = getattr(new, "state_id", None)
            ask = self.asks[new.req_id]
            sequence = _Sequence(ask.tokens, ask.prompt_length, known, ring, ask.salt)
            self._sequences[new.req_id] = sequence
            sequence.take_blocks(new.block_ids, replaces=True)
            if new.req_id in self._transfers.arrived:
                self._pull(new.req_id, sequence, new.num_computed_tokens)
            else:
                self.report.hit_tokens += new.num_computed_tokens
            yield new.req_id, new.num_computed_tokens
        cached = step.scheduled_cached_reqs
        for index, name in enumerate(cached.req_ids):
            sequence = self._sequences[name]
            if is_resumed := name in getattr(cached, "resumed_req_ids", ()):
                sequence.known = len(cached.all_token_ids[name])
                # vllm's model runner asserts the same.
                assert cached.new_block_ids[index] is not None, "a resumed request has no blocks"
            if blocks := cached.new_block_ids[index]:
                sequence.take_blocks(blocks, replaces=is_resumed)
            yield name, cached.num_computed_tokens[index]

    def _pull(self, name, sequence, length):
        """Stamps what a prefill node has sent."""
        pulled = shallow_copy(sequence)
        tables = zip(sequence.tables, self._transfers.arrived.pop(name), strict=True)
        pulled.tables = [table * np.isin(table, targets) for table, targets in tables]
        self.report.pulled_blocks += int(sum(map(np.count_nonzero, pulled.tables)))
        self._write(name, pulled, sequence.stamps, 0, length)

    def _run(self, name, computed, count, drafts):
        sequence = self._sequences[name]
        # The async scheduler counts draft tokens as accepted, and the runner corrects that.
        start = min(computed, sequence.known - 1)
        right = min(start + count - drafts, len(sequence.tokens))
        # The runner has room for max_model_len tokens, the sampled one among them.
        if start + count + (not drafts) > self.model_config.max_model_len:
            self.report.faults.setdefault("past the limit", f"request {name}: {start} + {count}")
        self._sampled[name] = []
        if right >= sequence.known:
            most = min(drafts, max(0, len(sequence.tokens) - right - 1))
            accepted = min(most, int(self._rng.integers(drafts + 2)))
            self._sampled[name] = sequence.tokens[right : right + accepted + 1].tolist()
            # A request that has ended may be run once more before the scheduler knows.
            if sequence.is_spoilt or not self._sampled[name]:
                self._sampled[name] = [_WRONG_DRAFT] * (accepted + 1)
            right += accepted
            sequence.known = min(right + 1, len(sequence.tokens))
            self.report.drafted += drafts
            self.report.accepted += accepted
        end = start + count
        self.report.prefilled += max(0, min(end, sequence.prompt_length) - start)
        return name, sequence, sequence.stamps_with(right, end - right), start, end

    def _write(self, name, sequence, prefixes, start, end):
        for group, cache in enumerate(self._caches):
            _, first, last = cache.slots(start, end)
            if first < last:
                contents = cache.contents(prefixes, first, last)
                place = (group, cache.slots_per_block, sequence.tables[group])
                # A block may be shared in the very step that first fills it, but never later.
                if cache.kind == "entries":
                    blocks = self._pools[group].full_blocks_that_hold(*place, first, contents)
                    if blocks and self._is_shared(name, group, blocks):
                        self._fault("shared write", name, cache, first)
                self._pools[group].write(*place, first, contents)
        if sequence.ring is not None:
            for slot in self._rings.advance(sequence.ring, prefixes, start, end)[:1]:
                self._fault("wrong KV", name, "ring", slot)

    def _is_shared(self, name, group, blocks):
        """A request that a later step admits does not count. It reads after this step's writes."""
        others = (each.tables[group] for key, each in self._sequences.items() if key != name)
        return self.holders(group, blocks) > 1 and any(np.isin(blocks, t).any() for t in others)

    def _read(self, name, sequence, prefixes, start, end):
        for group, cache in enumerate(() if sequence.is_spoilt else self._caches):
            first, _, last = cache.slots(start, end)
            contents = cache.contents(prefixes, first, last)
            place = (group, cache.slots_per_block, sequence.tables[group])
            oldest = sequence.tables[group][first // cache.slots_per_block :][:1]
            if len(contents) and not self.holders(group, oldest):
                self._fault("freed block", name, cache, first)
            self.report.slots_read += len(contents)
            for slot in self._pools[group].wrong_slots(*place, first, contents)[:1]:
                self._fault("wrong KV", name, cache, f"{slot} for positions {start} to {end}")

    def _fault(self, kind, name, cache, slot):
        self.report.faults.setdefault(kind, f"request {name}: {cache}, slot {slot}")

    def sample_tokens(self, grammar_output):
        return self._with_notices(runner_output(self._sampled))

    def take_draft_token_ids(self):
        """Returns placeholders. `_run` decides at random how many of them are accepted."""
        count = self.speculative_config.num_speculative_tokens
        return DraftTokenIds(list(self._sampled), [[_WRONG_DRAFT] * count for _ in self._sampled])
