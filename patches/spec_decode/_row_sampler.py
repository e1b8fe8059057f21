"""Runs the release's own sampler on every row of a step, with that row's history and seed."""

from dataclasses import replace
from itertools import accumulate
from typing import Any

import torch
from vllm.v1.outputs import LogprobsTensors, SamplerOutput
from vllm_ascend.sample import rejection_sampler

from dsv4_patch.apis.sampling import has_penalty, seed_at
from dsv4_patch.patches.spec_decode._reply_tokens import NO_TOKEN, ReplyTokens
from dsv4_patch.patches.spec_decode._row_processors import Row, processors_for

# 0.13.0rc3, which lacks this class, always verifies three or more drafts as a block. That is lossy.
_VERIFIES_BLOCKS = not hasattr(rejection_sampler, "AscendRejectionSampler")
_SMALLEST_BLOCK = 3
# The fields of SamplingMetadata that are tensors with a row for each request.
_BY_REQUEST = ("temperature", "top_p", "top_k")
_PENALTIES = (
    "prompt_token_ids",
    "frequency_penalties",
    "presence_penalties",
    "repetition_penalties",
)


class RowSampler:
    """Takes the place of one model runner's `_sample`. `drafts` is its SpecDecodeMetadata."""

    def __init__(self, runner: Any) -> None:
        self._runner = runner
        self._replies = ReplyTokens()
        self._metadata: Any = None
        self._requests: list[Any] = []
        self._has_options = False
        self._forbidden: torch.Tensor | None = None

    def is_needed(self, drafts: Any) -> bool:
        batch = self._runner.input_batch
        # The runner makes new metadata whenever its batch changes.
        if batch.sampling_metadata is not self._metadata:
            self._metadata = batch.sampling_metadata
            self._requests = [self._runner.requests[name] for name in batch.req_ids]
            self._has_options = any(self._is_at_risk(r.sampling_params) for r in self._requests)
            self._forbidden = self._forbidden_tokens() if self._has_options else None
        is_block = _VERIFIES_BLOCKS and drafts and drafts.max_spec_len >= _SMALLEST_BLOCK
        return self._has_options or bool(is_block and not self._metadata.all_greedy)

    def _is_at_risk(self, params: Any) -> bool:
        """Whether stock's sampler may get this request, or one beside it, wrong."""
        names_tokens = params.allowed_token_ids or getattr(params, "logprob_token_ids", None)
        if names_tokens or _follows_its_reply(params):
            return True
        is_wrong_with_drafts = params.logit_bias or params.min_p or params.logprobs is not None
        return bool(self._runner.speculative_config and is_wrong_with_drafts)

    def _forbidden_tokens(self) -> torch.Tensor | None:
        """The batch's own mask stays behind when a request moves, and binds the next one there."""
        allowed = [request.sampling_params.allowed_token_ids for request in self._requests]
        if not any(allowed):
            return None
        mask = torch.zeros(len(allowed), self._runner.input_batch.vocab_size, dtype=torch.bool)
        for row, tokens in zip(mask, allowed, strict=True):
            if tokens:
                row.fill_(True)[tokens] = False
        return mask.to(self._runner.device, non_blocking=True)

    def sample(self, logits: torch.Tensor, drafts: Any) -> Any:
        runner = self._runner
        runner.input_batch.update_async_output_token_ids()
        self._replies.fill_in()
        counts = drafts.num_draft_tokens if drafts else [0] * len(self._requests)
        rows = self._rows(counts, drafts)
        metadata = self._metadata_for(rows, logits.device)
        if getattr(runner.ascend_config, "enable_async_exponential", False):
            # The noise that it drew during the forward pass knew nothing of these seeds.
            runner.sampler.do_async_exponential(len(rows), logits.shape[1], metadata.generators)
        # The logits may be padded, for a head that is sharded over data-parallel ranks.
        output = runner.sampler(logits=logits[: len(rows)], sampling_metadata=metadata)
        tokens = output.sampled_token_ids
        logprobs = output.logprobs_tensors and self._logprobs(output, rows)
        if drafts:
            tokens, logprobs = _verify(tokens.flatten(), logprobs, counts, drafts.draft_token_ids)
        if runner.use_async_scheduling:
            self._replies.expect(self._requests, tokens, _follows_its_reply)
        return SamplerOutput(sampled_token_ids=tokens, logprobs_tensors=logprobs)

    def _rows(self, counts: list[int], drafts: Any) -> list[Row]:
        """The batch's own copies of the drafts are placeholders under async scheduling."""
        needs_drafts = drafts and any(_reads_its_reply(r.sampling_params) for r in self._requests)
        drafted = drafts.draft_token_ids.tolist() if needs_drafts else []
        rows, first = [], 0
        for index, (request, count) in enumerate(zip(self._requests, counts, strict=True)):
            params, reply = request.sampling_params, request.output_token_ids
            for depth in range(count + 1):
                history = reply + drafted[first : first + depth] if _reads_its_reply(params) else []
                rows.append(Row(index, params, len(reply) + depth, history))
            first += count
        return rows

    def _metadata_for(self, rows: list[Row], device: torch.device) -> Any:
        stock = self._metadata
        # The runner rewinds these after a prefill chunk, which fails on one that has not been used.
        stock.generators.clear()
        changes: dict[str, Any] = {
            "generators": {
                number: torch.Generator(device).manual_seed(seed_at(row.params.seed, row.position))
                for number, row in enumerate(rows)
                if row.params.seed is not None and row.params.temperature
            },
            "allowed_token_ids_mask": self._forbidden,
        }
        has_chosen_ids = bool(getattr(stock, "logprob_token_ids", None))
        if has_chosen_ids:
            changes["logprob_token_ids"] = None
        if has_chosen_ids or stock.max_num_logprobs is not None:
            # This asks for the whole vocabulary's.
            changes["max_num_logprobs"] = -1
        if self._runner.speculative_config:
            owners = torch.tensor([row.request for row in rows]).to(device, non_blocking=True)
            for name in _BY_REQUEST if stock.no_penalties else _BY_REQUEST + _PENALTIES:
                if (values := getattr(stock, name)) is not None:
                    changes[name] = values[owners]
            if self._forbidden is not None:
                changes["allowed_token_ids_mask"] = self._forbidden[owners]
            changes["output_token_ids"] = [row.history for row in rows]
            changes["bad_words_token_ids"] = {
                number: row.params.bad_words_token_ids
                for number, row in enumerate(rows)
                if row.params.bad_words_token_ids
            }
            changes["logitsprocs"] = processors_for(rows)
        return replace(stock, **changes)

    def _logprobs(self, output: Any, rows: list[Row]) -> Any:
        """Each row has its token, and then the likeliest tokens or those that its request chose."""
        everything = output.logprobs_tensors.logprobs
        chosen = [getattr(row.params, "logprob_token_ids", None) or [] for row in rows]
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


def _reads_its_reply(params: Any) -> bool:
    return has_penalty(params) or bool(params.bad_words_token_ids)


def _follows_its_reply(params: Any) -> bool:
    """Whether its next token depends on the tokens that it has sampled, or on their number."""
    is_seeded = params.seed is not None and params.temperature
    return bool(is_seeded or params.min_tokens or _reads_its_reply(params))


def _verify(
    sampled: torch.Tensor, logprobs: Any, counts: list[int], drafted: torch.Tensor
) -> tuple[torch.Tensor, Any]:
    """Keeps each request's tokens up to the first that differs from its draft."""
    layout = torch.tensor([counts, list(accumulate(counts))]).to(sampled.device, non_blocking=True)
    count, end = layout.unsqueeze(2)
    depth = torch.arange(max(counts) + 1, device=sampled.device)
    drafts = end - count + torch.minimum(depth, count)
    # Each earlier request has one row more than it has drafts.
    rows = drafts + torch.arange(len(counts), device=sampled.device).unsqueeze(1)
    tokens = sampled[rows]
    is_last = ((depth >= count) | (tokens != drafted[drafts.clamp(max=len(drafted) - 1)])).int()
    is_kept = is_last.cumsum(1) == is_last
    if logprobs:
        # Later releases drop the rejected rows themselves, on the host.
        wanted = rows.flatten() if hasattr(LogprobsTensors, "filter") else rows[is_kept]
        logprobs = LogprobsTensors(*(each[wanted] for each in logprobs[:3]))
    return tokens.masked_fill(~is_kept, NO_TOKEN), logprobs
