"""Runs the release's own sampler on every row of the logits, with that row's history and seed."""

from dataclasses import replace

import torch
from vllm import SamplingParams
from vllm.v1.outputs import LogprobsTensors, SamplerOutput

from dsv4_patch.models.deepseek_v4.logits_processors import forbidden_token_mask
from dsv4_patch.models.deepseek_v4.output_tokens import NO_TOKEN, PendingTokens
from dsv4_patch.models.deepseek_v4.verification import Verified, verify
from dsv4_patch.models.sampling import has_penalty, seed_at
from dsv4_patch.patches._adapters.sampler import (
    SamplingMetadata,
    SamplingRunner,
    SpecDecodeMetadata,
    always_verifies_in_blocks,
    draws_noise_early,
    filters_logprobs_on_host,
    has_logprob_token_ids,
    logprob_token_ids,
)
from dsv4_patch.patches.spec_decode._row_processors import LogitsRow, processors_for

# Block verification begins at this many draft tokens.
_SMALLEST_BLOCK = 3
# As `max_num_logprobs`, this asks for the logprobs of the whole vocabulary.
_ALL_LOGPROBS = -1
# The fields of SamplingMetadata that are tensors with a row for each request.
_PER_REQUEST = ("temperature", "top_p", "top_k")
_PENALTIES = (
    "prompt_token_ids",
    "frequency_penalties",
    "presence_penalties",
    "repetition_penalties",
)


class RowSampler:
    """Samples in place of one model runner's `_sample`. Call `is_needed` before each `sample`."""

    def __init__(self, runner: SamplingRunner) -> None:
        self._runner = runner
        self._pending = PendingTokens()
        self._read_batch()

    def is_needed(self, drafts: SpecDecodeMetadata | None) -> bool:
        """Whether the stock sampler may get any request of this step wrong."""
        if self._runner.input_batch.sampling_metadata is not self._metadata:
            self._read_batch()
        if self._has_risky_options:
            return True
        is_block = always_verifies_in_blocks() and drafts and drafts.max_spec_len >= _SMALLEST_BLOCK
        return bool(is_block and not self._metadata.all_greedy)

    def sample(self, logits: torch.Tensor, drafts: SpecDecodeMetadata | None) -> SamplerOutput:
        runner = self._runner
        runner.input_batch.update_async_output_token_ids()
        self._pending.replace_placeholders()
        rows = self._rows(drafts)
        metadata = self._metadata_for(rows, logits.device)
        if draws_noise_early(runner):
            # The noise from the forward pass was drawn without these rows' seeds, so draw again.
            runner.sampler.do_async_exponential(len(rows), logits.shape[1], metadata.generators)
        # The logits may be padded, if the LM head is sharded over data-parallel ranks.
        output = runner.sampler(logits=logits[: len(rows)], sampling_metadata=metadata)
        tokens = output.sampled_token_ids
        logprobs = output.logprobs_tensors and self._logprobs(output, rows)
        if drafts:
            verified = verify(tokens.flatten(), drafts.draft_token_ids, drafts.num_draft_tokens)
            tokens, logprobs = verified.tokens, logprobs and _logprobs_of(verified, logprobs)
        if runner.use_async_scheduling:
            outputs = {
                index: request.output_token_ids
                for index, request in enumerate(self._requests)
                if _depends_on_output(request.sampling_params)
            }
            self._pending.start_copy(tokens, outputs)
        return SamplerOutput(sampled_token_ids=tokens, logprobs_tensors=logprobs)

    def _read_batch(self) -> None:
        """Notes what stays the same until the batch's requests change."""
        runner, batch = self._runner, self._runner.input_batch
        self._metadata: SamplingMetadata = batch.sampling_metadata
        self._requests = [runner.requests[name] for name in batch.req_ids]
        self._has_risky_options = any(self._is_risky(r.sampling_params) for r in self._requests)
        self._forbidden = self._forbidden_tokens() if self._has_risky_options else None

    def _is_risky(self, params: SamplingParams) -> bool:
        """Whether the stock sampler may get this request, or another one in its batch, wrong."""
        if params.allowed_token_ids or logprob_token_ids(params) or _depends_on_output(params):
            return True
        is_wrong_with_drafts = params.logit_bias or params.min_p or params.logprobs is not None
        return bool(self._runner.speculative_config and is_wrong_with_drafts)

    def _forbidden_tokens(self) -> torch.Tensor | None:
        """Builds the mask for `allowed_token_ids`.

        The batch's own mask is unreliable. When a request moves to another index, its row of that
        mask stays behind and restricts the next request at the old index.
        """
        allowed = [request.sampling_params.allowed_token_ids for request in self._requests]
        if not any(allowed):
            return None
        mask = forbidden_token_mask(allowed, self._runner.input_batch.vocab_size)
        return mask.to(self._runner.device, non_blocking=True)

    def _rows(self, drafts: SpecDecodeMetadata | None) -> list[LogitsRow]:
        """Describes each row of the logits. A request has one per draft token, and one more."""
        counts = drafts.num_draft_tokens if drafts else [0] * len(self._requests)
        drafted = []
        if drafts and any(_reads_output(request.sampling_params) for request in self._requests):
            # Read them from the device: under async scheduling, the host has only placeholders.
            drafted = drafts.draft_token_ids.tolist()
        rows, first = [], 0
        for index, (request, count) in enumerate(zip(self._requests, counts, strict=True)):
            params, output = request.sampling_params, request.output_token_ids
            needs_history = _reads_output(params)
            for depth in range(count + 1):
                history = output + drafted[first : first + depth] if needs_history else []
                rows.append(LogitsRow(index, params, len(output) + depth, history))
            first += count
        return rows

    def _metadata_for(self, rows: list[LogitsRow], device: torch.device) -> SamplingMetadata:
        """Returns a copy of the batch's metadata in which each row of the logits is a request."""
        stock = self._metadata
        # The runner rewinds these after a prefill chunk, and that fails for an unused generator.
        stock.generators.clear()
        changes: dict[str, object] = {
            "generators": {
                index: torch.Generator(device).manual_seed(seed_at(row.params.seed, row.position))
                for index, row in enumerate(rows)
                if _is_seeded(row.params)
            },
            "allowed_token_ids_mask": self._forbidden,
        }
        if has_logprob_token_ids(stock):
            changes.update(logprob_token_ids=None, max_num_logprobs=_ALL_LOGPROBS)
        elif stock.max_num_logprobs is not None:
            changes["max_num_logprobs"] = _ALL_LOGPROBS
        if self._runner.speculative_config:
            owners = torch.tensor([row.request for row in rows]).to(device, non_blocking=True)
            for name in _PER_REQUEST if stock.no_penalties else _PER_REQUEST + _PENALTIES:
                if (values := getattr(stock, name)) is not None:
                    changes[name] = values[owners]
            if self._forbidden is not None:
                changes["allowed_token_ids_mask"] = self._forbidden[owners]
            changes["output_token_ids"] = [row.history for row in rows]
            changes["bad_words_token_ids"] = {
                index: row.params.bad_words_token_ids
                for index, row in enumerate(rows)
                if row.params.bad_words_token_ids
            }
            changes["logitsprocs"] = processors_for(rows)
        return replace(stock, **changes)

    def _logprobs(self, output: SamplerOutput, rows: list[LogitsRow]) -> LogprobsTensors:
        """Picks the logprobs to return for each row, out of those of the whole vocabulary.

        The sampled token comes first. Then come the request's `logprob_token_ids` if it has any,
        and otherwise the most likely tokens.
        """
        everything = output.logprobs_tensors.logprobs
        chosen = [logprob_token_ids(row.params) for row in rows]
        width = max(self._metadata.max_num_logprobs or 0, *map(len, chosen))
        sampled = output.sampled_token_ids.flatten().long()
        top = self._runner.sampler.gather_logprobs(everything, width, sampled)
        if not any(chosen):
            return top
        padded = torch.tensor(
            [[NO_TOKEN, *ids, *[NO_TOKEN] * (width - len(ids))] for ids in chosen]
        )
        padded = padded.to(sampled.device, non_blocking=True)
        ids = torch.where(padded == NO_TOKEN, top.logprob_token_ids.long(), padded)
        return LogprobsTensors(ids.int(), everything.gather(1, ids), top.selected_token_ranks)


def _is_seeded(params: SamplingParams) -> bool:
    return params.seed is not None and bool(params.temperature)


def _reads_output(params: SamplingParams) -> bool:
    """Whether the request's next token depends on which tokens it has output so far."""
    return has_penalty(params) or bool(params.bad_words_token_ids)


def _depends_on_output(params: SamplingParams) -> bool:
    """Whether the request's next token depends on its output so far, or on that output's length."""
    return _is_seeded(params) or bool(params.min_tokens) or _reads_output(params)


def _logprobs_of(verified: Verified, logprobs: LogprobsTensors) -> LogprobsTensors:
    """Selects the rows of logprobs that the runner expects after verification."""
    rows = verified.logit_rows
    wanted = rows.flatten() if filters_logprobs_on_host() else rows[verified.is_kept]
    return LogprobsTensors(*(each[wanted] for each in logprobs[:3]))
