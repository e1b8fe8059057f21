"""Watches a real worker. Pass it as `--worker-extension-cls dsv4_twin.probe.Probe`.

It changes nothing that the model computes. Its methods are called through /collective_rpc, which
passes only strings.
"""

import gc
from collections import defaultdict
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from unittest import mock

import torch

from dsv4_patch.cache.copies import BlockCopy, copies_for
from dsv4_patch.cache.state_ring import RING_BLOCKS
from dsv4_twin import ledger
from dsv4_twin.counting import Counting
from dsv4_twin.poison import poison_new_memory


class Recording:
    """By request and position. A position that is computed again replaces its record."""

    def __init__(self):
        self.logits = defaultdict(dict)
        self.selections = defaultdict(dict)
        # For the last accepted position, one row for each draft.
        self.drafts = defaultdict(dict)
        # For each step, each request's (first position, tokens).
        self.steps = []


class Probe:
    _recording = None

    def record(self):
        if self._recording is None:
            self._watch_target(self.model_runner)
            if getattr(self.model_runner, "drafter", None):
                self._watch_drafter(self.model_runner.drafter)
        self._recording = Recording()
        ledger.clear()
        ledger.keeps_choices = True

    def save(self, folder):
        """Returns this rank's summary. The tensors go to a file, for the oracle."""
        recording, rank = self._recording, torch.distributed.get_rank()
        kept = {name: dict(getattr(recording, name)) for name in ("logits", "selections", "drafts")}
        torch.save(kept | {"roundings": ledger.choices["roundings"]}, Path(folder, f"{rank}.pt"))
        counts = {"launches": ledger.launches, "bytes": ledger.operand_bytes}
        return {"steps": recording.steps, "events": dict(ledger.events)} | {
            name: dict(counter) for name, counter in counts.items()
        }

    def set_chunk(self, tokens):
        """With one rank, the scheduler is in this process and reads the same config."""
        self.scheduler_config.long_prefill_token_threshold = int(tokens)

    def preempt_at(self, position):
        """Each request is once refused a block there. With one rank, the scheduler is here too."""
        gc.unfreeze()
        (manager,) = (each for each in gc.get_objects() if type(each).__name__ == "KVCacheManager")
        allocate, refused = manager.allocate_slots, set()

        def allocate_slots(request, *args, **kwargs):
            if request.num_computed_tokens >= int(position) and request not in refused:
                refused.add(request)
                return None
            return allocate(request, *args, **kwargs)

        manager.allocate_slots = allocate_slots

    def undo(self, patch):
        """For one that acts at each step, this saves starting another server without it."""
        from dsv4_patch.overlay.process import current_overlay

        current_overlay().undo(patch)

    @torch.inference_mode()
    def poison(self):
        """Fills every cache with NaN, so that reading an unwritten row cannot go unseen."""
        for layer in self.vllm_config.compilation_config.static_forward_context.values():
            caches = (getattr(layer, name, ()) for name in ("kv_cache", "kv_state"))
            for tensor in torch.utils._pytree.tree_leaves(list(caches)):
                if tensor.is_floating_point():
                    tensor.fill_(torch.nan)

    def count_launches(self):
        """Of each forward pass of the target. Caches and weights are not among its bytes."""
        runner, model = self.model_runner, self.model_runner.model
        layers = self.vllm_config.compilation_config.static_forward_context.values()
        caches = [getattr(layer, name, ()) for layer in layers for name in ("kv_cache", "kv_state")]
        kept, forward = (
            [*torch.utils._pytree.tree_leaves(caches), *model.parameters()],
            model.forward,
        )

        def counted(*args, **kwargs):
            with Counting(kept) as counting:
                self._counts.append({"launches": counting.launches, "bytes": counting.bytes})
                return forward(*args, **kwargs)

        runner.model.forward, self._counts = counted, []

    def launches(self):
        return {"steps": [{what: dict(each[what]) for what in each} for each in self._counts]}

    def poison_what_is_handed_out(self):
        """Whatever a block or a ring held before, a request finds NaN in it."""
        self._before_each_step(lambda step: poison_new_memory(self.model_runner, step))

    def lose_copies(self, kind):
        """Breaks prefix hits on purpose. `kind` is `restores` or `blocks`."""

        def lose(step):
            is_lost = {
                "restores": lambda copy: getattr(copy, "is_restore", False),
                "blocks": lambda copy: isinstance(copy, BlockCopy),
            }[self._lost_copies]
            step.dsv4_copies = [copy for copy in copies_for(step) if not is_lost(copy)]
            step.kv_cache_block_copies = None

        if not hasattr(self, "_lost_copies"):
            self._before_each_step(lose)
        self._lost_copies = kind

    @torch.inference_mode()
    def rows_that_a_dummy_step_changes(self):
        """But for the null block's and the null ring's. As in a graph, its attention runs."""
        runner, layers = (
            self.model_runner,
            self.vllm_config.compilation_config.static_forward_context,
        )
        kept = [
            tensor[first:]
            for layer in layers.values()
            for name, first in (("kv_cache", 1), ("kv_state", RING_BLOCKS))
            for tensor in torch.utils._pytree.tree_leaves(getattr(layer, name, ()))
        ]
        kept = [tensor for tensor in kept if tensor.numel()]
        before = [tensor.nansum(dim=-1) for tensor in kept]
        with ExitStack() as stack:
            if hasattr(runner, "input_batch"):
                attending = partial(runner._dummy_run, force_attention=True)
                stack.enter_context(mock.patch.object(runner, "_dummy_run", attending))
            self.execute_dummy_batch()
        after = (tensor.nansum(dim=-1) for tensor in kept)
        return sum(int((old != new).sum()) for old, new in zip(before, after, strict=True))

    def _before_each_step(self, prepare):
        execute = self.model_runner.execute_model

        def prepare_and_execute(step, *args, **kwargs):
            prepare(step)
            return execute(step, *args, **kwargs)

        self.model_runner.execute_model = prepare_and_execute

    def _watch_target(self, runner):
        execute = runner.execute_model

        @torch.inference_mode()
        def execute_and_record(step, *args, **kwargs):
            ledger.choices["selections"].clear()
            output = execute(step, *args, **kwargs)
            if runner.execute_model_state and not kwargs.get("dummy_run"):
                self._record_step(runner, step)
            return output

        runner.execute_model = execute_and_record

    def _record_step(self, runner, step):
        state, tokens = runner.execute_model_state, step.total_num_scheduled_tokens
        logits = runner.model.compute_logits(state.hidden_states[:tokens])
        # The V2 runner makes a batch for each step.
        batch = getattr(state, "input_batch", None)
        positions = (batch or state).positions[:tokens].tolist()
        selections = _by_layer(ledger.choices["selections"], tokens)
        row, spans = 0, []
        for request in (batch or runner.input_batch).req_ids:
            count = step.num_scheduled_tokens[request]
            spans.append((positions[row], count))
            for index in range(row, row + count):
                self._recording.logits[request][positions[index]] = logits[index]
                self._recording.selections[request][positions[index]] = selections[:, index]
            row += count
        self._recording.steps.append(spans)

    def _watch_drafter(self, drafter):
        propose, compute_logits, rows = drafter._propose, drafter.model.compute_logits, []

        def keep_logits(*args, **kwargs):
            rows.append(compute_logits(*args, **kwargs))
            return rows[-1]

        def propose_and_record(**given):
            last = given.get("last_token_indices", given.get("token_indices_to_sample"))
            if last is None:
                last = given["common_attn_metadata"].query_start_loc[1:] - 1
            positions = given["target_positions"][last].tolist()
            rows.clear()
            drafts = propose(**given)
            # DSpark makes all its rows at once, and adds its Markov bias to them in place.
            is_dspark = drafter.method == "dspark"
            steps = rows[0].unflatten(0, (len(last), -1)) if is_dspark else torch.stack(rows, dim=1)
            for index, request in enumerate(self.model_runner.input_batch.req_ids):
                # After a chunk that does not end the prompt, the drafts are thrown away.
                if positions[index] + 1 >= self.model_runner.requests[request].num_prompt_tokens:
                    self._recording.drafts[request][positions[index]] = steps[index]
            return drafts

        drafter._propose, drafter.model.compute_logits = propose_and_record, keep_logits


def _by_layer(calls, tokens):
    """Each layer selects for its prefill rows, then for the decode rows before them."""
    if len(calls[0]) < tokens:
        calls = [torch.cat(pair) for pair in zip(calls[1::2], calls[::2], strict=True)]
    return torch.stack(calls)
