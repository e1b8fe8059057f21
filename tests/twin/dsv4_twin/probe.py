"""Watches a real worker. Pass it as `--worker-extension-cls dsv4_twin.probe.Probe`.

Recording changes nothing that the model computes. The methods are called through /collective_rpc,
which passes only strings.
"""

from collections import defaultdict
from pathlib import Path

import torch

from dsv4_twin import ledger
from dsv4_twin.counting import Counting
from dsv4_twin.meddling import Meddling

_VOCABULARY_TENSORS = ("embed_tokens.weight", "head.weight")


class Recording:
    """By request and position. A position that is computed again replaces its record."""

    def __init__(self):
        self.logits = defaultdict(dict)
        self.selections = defaultdict(dict)
        # For the last accepted position, one row for each draft.
        self.drafts = defaultdict(dict)
        # For each step, each request's (first position, tokens).
        self.steps = []


class Probe(Meddling):
    _recording = None

    def record(self):
        if self._recording is None:
            self._watch_target(self.model_runner)
            if hasattr(getattr(self.model_runner, "drafter", None), "_propose"):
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
        return {
            "steps": recording.steps,
            "events": dict(ledger.events),
            "attention": ledger.choices["attention shapes"],
        } | {name: dict(counter) for name, counter in counts.items()}

    def drafter_vocabulary(self):
        """How many of the target's embedding and head the drafter has."""
        runner = self.model_runner
        drafter = (getattr(runner, "drafter", None) or runner.speculator).model
        own = [p for name, p in drafter.named_parameters() if name.endswith(_VOCABULARY_TENSORS)]
        targets = (runner.model.model.embed_tokens.weight, runner.model.lm_head.weight)
        return {"same as the target's": sum(any(map(each.equal, own)) for each in targets)}

    def lowest_draft_slot(self):
        """In DSpark's last step."""
        slots = self.model_runner.drafter._per_group_query_slot_mapping_buffers.values()
        return min(int(each.min()) for each in slots)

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
    if not calls:
        return torch.empty(0, tokens)
    if len(calls[0]) < tokens:
        calls = [torch.cat(pair) for pair in zip(calls[1::2], calls[::2], strict=True)]
    return torch.stack(calls)
