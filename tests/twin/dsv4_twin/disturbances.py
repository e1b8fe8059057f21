"""Ways for a test to disturb a real worker on purpose. `Probe` inherits them all."""

import gc
from contextlib import ExitStack
from functools import partial, wraps
from pathlib import Path
from unittest import mock

import torch
from vllm.config import set_current_vllm_config

from dsv4_patch.cache.copies import BlockCopy, attach_copies, copies_for
from dsv4_patch.cache.rc3.state_ring import RING_BLOCKS
from dsv4_twin.lazy_memory import fill_with_nan
from dsv4_twin.poison import poison_new_memory
from dsv4_twin.tensors import stored_in


def _the_only(class_name):
    gc.unfreeze()
    (found,) = (each for each in gc.get_objects() if type(each).__name__ == class_name)
    return found


class Disturbances:
    """Methods that reach the scheduler or the engine need one rank, which shares their process."""

    def set_chunk(self, tokens):
        """Limits the length of a prefill chunk."""
        self.scheduler_config.long_prefill_token_threshold = int(tokens)

    def preempt_at(self, position):
        """Preempts each request once, by refusing it a block at this position."""
        manager = _the_only("KVCacheManager")
        allocate, refused = manager.allocate_slots, set()

        @wraps(allocate)
        def allocate_slots(request, *args, **kwargs):
            if request.num_computed_tokens >= int(position) and request not in refused:
                refused.add(request)
                return None
            return allocate(request, *args, **kwargs)

        manager.allocate_slots = allocate_slots

    def force_resets_after(self, *steps):
        """Resets the prefix cache after each of these steps, counted from the next request."""
        core, done, self._resets = _the_only("EngineCoreProc"), [], 0

        def post_step(model_executed):
            type(core).post_step(core, model_executed)
            if model_executed:
                done.append(True)
                if str(len(done)) in steps:
                    assert core.reset_prefix_cache(reset_running_requests=True)
                    self._resets += 1

        core.post_step = post_step

    def forced_resets(self):
        return self._resets

    def discard_verify_steps(self, row):
        """Tells the drafter that this row of a batch of two gave no token."""
        drafter, row, self._draft_starts = self.model_runner.drafter, int(row), set()
        methods = type(drafter)

        def prepare(attention, drafts, counts):
            is_discarded = len(counts) == 2 and drafts.num_draft_tokens[row] > 0
            counts = counts.index_fill(0, torch.tensor(row), 0) if is_discarded else counts
            inputs = methods.prepare_inputs_padded(drafter, attention, drafts, counts)
            if is_discarded and drafter.method != "dspark":
                self._draft_starts.add(int(inputs[2][row] - attention.query_start_loc[row]) + 1)
            self._is_discarded = is_discarded
            return inputs

        def set_inputs(**given):
            starts = given["cad"].query_start_loc
            inputs = methods.set_inputs_first_pass(drafter, **given)
            if vars(self).pop("_is_discarded", False):
                first = given["target_positions"][starts[row]]
                own = drafter.positions[row * drafter.num_query_per_req]
                self._draft_starts.add(int(own - first))
            return inputs

        drafter.prepare_inputs_padded = prepare
        if drafter.method == "dspark":
            drafter.set_inputs_first_pass = set_inputs

    def draft_starts(self):
        """Returns how far from a discarded step's first position the draft tokens began."""
        return {"offsets": sorted(self._draft_starts)}

    def undo(self, patch):
        """Undoes a patch that acts in each step, which saves starting a server without it."""
        from dsv4_patch.overlay.process import current_overlay

        current_overlay().undo(patch)

    @torch.inference_mode()
    def poison(self):
        """Fills every cache with NaN, so that reading an unwritten slot cannot go unseen."""
        for layer in self.vllm_config.compilation_config.static_forward_context.values():
            caches = (getattr(layer, name, ()) for name in ("kv_cache", "kv_state"))
            for tensor in torch.utils._pytree.tree_leaves(list(caches)):
                if tensor.is_floating_point():
                    fill_with_nan(tensor)

    def poison_what_is_handed_out(self):
        """From now on, fills each block or ring with NaN when a request is given it."""
        self._before_each_step(lambda step: poison_new_memory(self.model_runner, step))

    def lose_copies(self, kind, least_requests=1):
        """Breaks prefix hits on purpose, in steps of at least this many requests.

        `kind` is `restores` or `blocks`.
        """

        def lose(step):
            if len(step.num_scheduled_tokens) < self._least_requests:
                return
            is_lost = {
                "restores": lambda copy: getattr(copy, "is_restore", False),
                "blocks": lambda copy: isinstance(copy, BlockCopy),
            }[self._lost_copies]
            attach_copies(step, [copy for copy in copies_for(step) if not is_lost(copy)])
            step.kv_cache_block_copies = None

        if not hasattr(self, "_lost_copies"):
            self._before_each_step(lose)
        self._lost_copies, self._least_requests = kind, int(least_requests)

    @torch.inference_mode()
    def slots_that_a_dummy_step_changes(self):
        """Counts the slots that a dummy step changes, except in the null block and the null ring.

        The step's attention is made to run, as it would in a replayed graph.
        """
        runner = self.model_runner
        layers = self.vllm_config.compilation_config.static_forward_context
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

    def load_again(self, folder, how):
        """Loads weights again: all by vllm's `reload`, or `some` straight into the model."""
        if how == "reload":
            with set_current_vllm_config(self.vllm_config):
                self.reload_weights(weights_path=folder)
        else:
            weights = stored_in(Path(folder)).items()
            self.get_model().load_weights(
                each for each in weights if ".0.self_attn.0.q_a_l" in each[0]
            )
