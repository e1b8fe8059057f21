"""Records a real worker's logits, draft logits and steps. It changes nothing that is computed."""

from collections import defaultdict
from itertools import groupby
from pathlib import Path

import torch

from dsv4_twin import ledger

RECORDS = ("logits", "selections", "drafts")


class Recording:
    """Results by request and position. Computing a position again replaces its record."""

    def __init__(self):
        self.logits = defaultdict(dict)
        self.selections = defaultdict(dict)
        # For the last accepted position, each draft token's row of logits, or only the token.
        self.drafts = defaultdict(dict)
        # For each step, each request's (first position, tokens).
        self.steps = []


class Recorder:
    """The recording methods of `Probe`."""

    _recording = None

    def record(self):
        if self._recording is None:
            self._watch(self.model_runner)
        self._recording = Recording()
        ledger.clear()
        ledger.keeps_choices = True

    def save(self, folder):
        """Returns this rank's summary. The tensors go to a file, for the oracle."""
        recording, rank = self._recording, torch.distributed.get_rank()
        kept = {name: _packed(getattr(recording, name)) for name in RECORDS}
        torch.save(
            kept | {"roundings": _by_width(ledger.choices["roundings"])}, Path(folder, f"{rank}.pt")
        )
        counts = {"launches": ledger.launches, "bytes": ledger.operand_bytes}
        return {
            "steps": recording.steps,
            "events": dict(ledger.events),
            "attention": ledger.choices["attention shapes"],
        } | {name: dict(counter) for name, counter in counts.items()}

    def _watch(self, runner):
        if not hasattr(runner, "_update_states"):
            self._watch_v2_target(runner)
            if runner.speculator:
                self._watch_v2_drafter(runner.speculator)
            return
        self._watch_v1_target(runner)
        if hasattr(getattr(runner, "drafter", None), "_propose"):
            self._watch_drafter(runner.drafter)

    def _watch_v1_target(self, runner):
        execute = runner.execute_model

        @torch.inference_mode()
        def execute_and_record(step, *args, **kwargs):
            ledger.choices["selections"].clear()
            output = execute(step, *args, **kwargs)
            if state := runner.execute_model_state:
                counts = {
                    each: step.num_scheduled_tokens[each] for each in runner.input_batch.req_ids
                }
                self._record_step(state.hidden_states, state.positions, counts)
            return output

        runner.execute_model = execute_and_record

    def _watch_v2_target(self, runner):
        """Only the sampler gets all of a step's tokens, if ranks have shared them out."""
        execute, sample = runner.execute_model, runner.sample

        def forget_and_execute(*args, **kwargs):
            ledger.choices["selections"].clear()
            return execute(*args, **kwargs)

        def record_and_sample(hidden_states, batch, *args, **kwargs):
            # Dummy steps have made-up requests, and do not come here.
            lengths = batch.query_start_loc.diff().tolist()
            counts = dict(zip(batch.req_ids, lengths, strict=False))
            self._record_step(hidden_states, batch.positions, counts)
            return sample(hidden_states, batch, *args, **kwargs)

        runner.execute_model, runner.sample = forget_and_execute, record_and_sample

    def _record_step(self, hidden_states, positions, counts):
        """`counts` has each request's number of tokens, in the order of the rows."""
        tokens = sum(counts.values())
        logits = self.model_runner.model.compute_logits(hidden_states[:tokens])
        positions = positions[:tokens].tolist()
        selections = (
            None if self._sees_a_part() else _by_layer(ledger.choices["selections"], tokens)
        )
        row, spans = 0, []
        for request, count in counts.items():
            spans.append((positions[row], count))
            for index in range(row, row + count):
                self._recording.logits[request][positions[index]] = logits[index]
                if selections is not None:
                    self._recording.selections[request][positions[index]] = selections[:, index]
            row += count
        self._recording.steps.append(spans)

    def _sees_a_part(self):
        """Whether this rank's indexers see only some of the tokens, or of the layers."""
        parallel = self.parallel_config
        return (
            parallel.pipeline_parallel_size > 1
            or parallel.prefill_context_parallel_size > 1
            or self.vllm_config.additional_config.get("enable_dsa_cp")
        )

    def _watch_v2_drafter(self, drafter):
        """Records DSpark's logits. Of MTP, or of a replayed graph, it records only the tokens."""
        propose, sample, rows = drafter.propose, getattr(drafter, "_sample_logits", None), []

        def keep_logits(logits, requests, positions, step, bias=None):
            rows.append(logits.clone() if bias is None else logits + bias)
            return sample(logits, requests, positions, step, *(() if bias is None else (bias,)))

        def propose_and_record(*args, **kwargs):
            rows.clear()
            drafts = propose(*args, **kwargs)
            # The runner asks for no drafts if every request is about to end.
            if not kwargs.get("dummy_run") and kwargs.get("num_speculative_tokens") != 0:
                batch, (sampled, rejected) = args[0], args[5:7]
                last = batch.query_start_loc[1 : len(sampled) + 1] - 1 - rejected
                steps = torch.stack(rows, dim=1) if rows else drafts.clone()
                for index in sampled.nonzero()[:, 0].tolist():
                    by_position = self._recording.drafts[batch.req_ids[index]]
                    by_position[int(batch.positions[last[index]])] = steps[index]
            return drafts

        drafter.propose = propose_and_record
        if sample:
            drafter._sample_logits = keep_logits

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


def load_rank(path):
    """Reads a file that `Recorder.save` has written."""
    saved = torch.load(path)
    for name in RECORDS:
        saved[name] = {
            request: dict(pair for each in stacks for pair in zip(*each, strict=True))
            for request, stacks in saved[name].items()
        }
    return saved


def _packed(records):
    """Stacks each request's records, as many small tensors save and load slowly."""

    def stacks(by_position):
        for _, alike in groupby(by_position.items(), lambda item: item[1].shape):
            positions, tensors = zip(*alike, strict=True)
            yield positions, torch.stack(tensors)

    return {request: list(stacks(by_position)) for request, by_position in records.items()}


def _by_width(roundings):
    """Joins the int8 values and the scales of all calls that had rows of one width."""
    calls = defaultdict(list)
    for values, scales in roundings:
        calls[values.shape[1]].append((values, scales))
    return {width: [*map(torch.cat, zip(*each, strict=True))] for width, each in calls.items()}


def _by_layer(calls, tokens):
    """Stacks the indexers' selections. A layer selects for prefill first, but decode rows lead."""
    if not calls:
        return torch.empty(0, tokens)
    if len(calls[0]) < tokens:
        calls = [torch.cat(pair) for pair in zip(calls[1::2], calls[::2], strict=True)]
    return torch.stack(calls)
