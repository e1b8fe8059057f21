"""Compares what a probe recorded with transformers. It answers JSON lines on standard input.

Two correct programs may break a near tie differently, and then differ by far more than their
rounding. So at a tie, and only there, the oracle takes the engine's choice.
"""

import json
import sys
from contextlib import ExitStack
from functools import lru_cache
from itertools import starmap
from pathlib import Path

import torch

from dsv4_twin.checkpoint import CONFIG
from dsv4_twin.longcat.reference import LongcatReference
from dsv4_twin.recorder import load_rank
from dsv4_twin.reference import Reference

# In standard deviations of a row's scores, and in int8 steps.
SELECTION_TIE = 1e-3
ROUNDING_TIE = 2e-3
# Comparing these first rules out most candidates cheaply.
_FIRST_COLUMNS = 8
WINDOW = CONFIG["sliding_window"]


@lru_cache(maxsize=4)
def reference_for(folder):
    (architecture,) = json.loads((folder / "config.json").read_bytes())["architectures"]
    return (LongcatReference if architecture.startswith("Longcat") else Reference)(folder)


class Run:
    """The ranks' files, and `tokens.json` with each request's prompt and reply."""

    def __init__(self, folder):
        self.tokens = json.loads(Path(folder, "tokens.json").read_bytes())
        self._ranks = [load_rank(path) for path in sorted(Path(folder).glob("*.pt"))]

    def by_position(self, kind, request):
        return next(rank[kind][request] for rank in self._ranks if request in rank[kind])

    def has_every_row(self, kind, request):
        """A prefix hit leaves out its positions, and some ranks record no selections."""
        ranks = (rank[kind].get(request, ()) for rank in self._ranks)
        return any(0 in found for found in ranks) and len(self.by_position(kind, request)) >= (
            len(self.tokens[request]) - 1
        )

    def rows(self, kind, request):
        """The records of every position except the last, whose token was never an input."""
        found = self.by_position(kind, request)
        return torch.stack([found[position] for position in range(len(self.tokens[request]) - 1)])

    def round_as_the_engine(self):
        tables = {}
        for width in {width for rank in self._ranks for width in rank["roundings"]}:
            parts = (rank["roundings"][width] for rank in self._ranks if width in rank["roundings"])
            values, scales = map(torch.cat, zip(*parts, strict=True))
            scales, order = scales.nan_to_num().sort()
            tables[width] = values[order], scales
        if not tables:
            # The weights are float, or the engine has left its activations unrounded.
            return lambda rows, scales: rows / scales
        return lambda rows, scales: _round(rows / scales, scales, *tables[rows.shape[1]])


def _round(exact, scales, engine_values, engine_scales):
    """Rounds rows to int8. A row with a tie takes the engine's values, if they fit it.

    The engine's candidates for a row are those with the same scale. The last that fits is taken.
    """
    rounded = exact.round()
    is_tied = ((exact - rounded).abs() > 0.5 - ROUNDING_TIE).any(dim=1)
    low, high = (torch.searchsorted(engine_scales, scales[:, 0] * (1 + d)) for d in (-2e-5, 2e-5))
    # Most rows have one candidate. Rows that the SwiGLU limit has clamped have thousands.
    rows = (is_tied & (high - low == 1)).nonzero()[:, 0]
    rows = rows[_fit(engine_values[low[rows]], exact[rows])]
    rounded[rows] = engine_values[low[rows]].float()
    for row in (is_tied & (high - low > 1)).nonzero()[:, 0].tolist():
        candidates = engine_values[low[row] : high[row]]
        candidates = candidates[_fit(candidates[:, :_FIRST_COLUMNS], exact[row, :_FIRST_COLUMNS])]
        if len(fitting := candidates[_fit(candidates, exact[row])]):
            rounded[row] = fitting[-1]
    return rounded


def _fit(values, exact):
    """Whether each row of int8 values is a rounding of the exact values."""
    return (values - exact).abs_().amax(dim=1) <= 0.5 + ROUNDING_TIE


class _SelectAsTheEngine:
    """Hooks for one layer's indexer, which sees a request's tokens in order."""

    def __init__(self, selections):
        self._remaining = selections

    def keep_scores(self, module, inputs, scores):
        self._scores = scores[0]

    def break_ties(self, module, inputs, chosen):
        rows, width = chosen.shape[1:]
        theirs, self._remaining = self._remaining[:rows, :width].long(), self._remaining[rows:]
        if not width:
            return chosen
        lowest = [self._scores.gather(1, each.clamp(min=0)).amin(1) for each in (chosen[0], theirs)]
        is_tie = lowest[0] - lowest[1] <= SELECTION_TIE * self._scores.std(dim=1)
        is_choice = (chosen[0] >= 0).all(dim=1)
        return torch.where((is_tie & is_choice)[:, None], theirs, chosen[0])[None]


@lru_cache(maxsize=8)
def _target(reference, run, request):
    """The logits and residual streams. A test often asks about a run's logits, then its drafts."""
    if not run.has_every_row("selections", request):
        return reference.run(run.tokens[request][:-1])
    indexers = [each for name, each in reference.target.named_modules() if name.endswith("indexer")]
    with ExitStack() as hooks:
        for indexer, selections in zip(
            indexers, run.rows("selections", request).unbind(1), strict=True
        ):
            replay = _SelectAsTheEngine(selections)
            hooks.enter_context(indexer.scorer.register_forward_hook(replay.keep_scores))
            hooks.enter_context(indexer.register_forward_hook(replay.break_ties))
        return reference.run(run.tokens[request][:-1])


@lru_cache(maxsize=1)
def _prepare(checkpoint, run):
    _target.cache_clear()
    reference, run = reference_for(Path(checkpoint)), Run(run)
    reference.round = run.round_as_the_engine()
    return reference, run


def _errors(pairs):
    """Summarises each row's largest difference. NaN counts as infinite."""
    errors = torch.cat([(a - b).abs().amax(dim=-1) for a, b in pairs]).nan_to_num(
        torch.inf, torch.inf
    )
    return {"worst": float(errors.max()), "median": float(errors.median()), "rows": len(errors)}


def logit_error(checkpoint, run):
    reference, run = _prepare(checkpoint, run)
    return _errors(
        (_target(reference, run, each)[0], run.rows("logits", each)) for each in run.tokens
    )


def resumed_error(checkpoint, run):
    """Compares the positions that were computed, which a prefix hit has made fewer."""
    reference, run = _prepare(checkpoint, run)
    expected = {request: _target(reference, run, request)[0] for request in run.tokens}
    return _errors(
        (logits[position][None], row[None])
        for request, logits in expected.items()
        for position, row in run.by_position("logits", request).items()
        if position < len(logits)
    )


def selection_error(checkpoint, run):
    """Counts the entries that the first indexer chose and the oracle did not, at each position."""
    (reference, run), chosen = _prepare(checkpoint, run), []
    indexer = next(
        each for name, each in reference.target.named_modules() if name.endswith("indexer")
    )
    (request,) = run.tokens
    with indexer.register_forward_hook(lambda _, __, entries: chosen.extend(entries[0].tolist())):
        reference.run(run.tokens[request][:-1])
    rows = zip(run.rows("selections", request)[:, 0].tolist(), chosen, strict=True)
    missed = torch.tensor(
        [len({*theirs} - {*ours}) for theirs, ours in rows][4 * CONFIG["index_topk"] :]
    )
    return _errors([(missed[:, None].float(), 0)])


def draft_error(checkpoint, run):
    reference, run = _prepare(checkpoint, run)
    pairs = _dspark_pairs if reference.dspark else _mtp_pairs
    found = (pair for each in run.tokens for pair in pairs(reference, run, each))
    return _errors(starmap(_comparable, found))


def _comparable(logits, drafts):
    """Where only a draft's token was recorded, that token must have the highest logit."""
    if drafts.is_floating_point():
        return logits, drafts
    return logits.amax(dim=1, keepdim=True), logits.gather(1, drafts.long()[:, None])


def _tokens_of(drafts):
    return (drafts.argmax(dim=1) if drafts.is_floating_point() else drafts).tolist()


def _dspark_pairs(reference, run, request):
    tokens, layers, dspark = run.tokens[request], reference.target.model.layers, reference.dspark
    outputs = {layer: [] for layer in layers}
    with ExitStack() as hooks:
        for layer in layers:
            keep = layer.register_forward_hook(lambda it, _, out: outputs[it].append(out[0]))
            hooks.enter_context(keep)
        _target.__wrapped__(reference, run, request)
    context = dspark.context([torch.cat(each) for each in outputs.values()])
    for position, rows in run.by_position("drafts", request).items():
        if position < len(context):
            sampled = tokens[position + 1]
            before = [sampled, *_tokens_of(rows)[:-1]]
            logits = dspark.logits(context[: position + 1], sampled, len(rows))
            yield logits + dspark.markov_bias(before), rows


def _mtp_pairs(reference, run, request):
    tokens, streams = run.tokens[request], _target(reference, run, request)[1]
    first_logits, first_streams = reference.draft(streams, tokens[1:])
    for position, steps in run.by_position("drafts", request).items():
        if position < len(streams):
            yield first_logits[position][None], steps[:1]
            # Each later step reads the step before it, and the token that the engine drafted.
            inputs, following = streams[: position + 1], tokens[1 : position + 2]
            previous = first_streams[position]
            for step in range(1, len(steps)):
                inputs = torch.cat((inputs, previous[None]))
                following = [*following, _tokens_of(steps)[step - 1]]
                logits, outputs = reference.draft(inputs, following, max(0, len(inputs) - WINDOW))
                previous = outputs[-1]
                yield logits[-1:], steps[step : step + 1]


def difference(run, other):
    """Compares two engines that were given the same prompts."""
    run, other = Run(run), Run(other)
    return _errors(
        (run.rows("logits", mine), other.rows("logits", theirs))
        for mine, theirs in zip(run.tokens, other.tokens, strict=True)
    )


def resumed_difference(run, cold):
    """Compares the positions that were computed after a prefix hit with a run that had none."""
    return _errors(_shared_rows("logits", Run(run), Run(cold)))


def resumed_draft_difference(run, cold):
    return _errors(_shared_rows("drafts", Run(run), Run(cold)))


def _shared_rows(kind, run, cold):
    for (mine, tokens), theirs in zip(run.tokens.items(), cold.tokens, strict=True):
        expected = cold.by_position(kind, theirs)
        for position, rows in run.by_position(kind, mine).items():
            if position + 1 < len(tokens) and (kind == "logits" or position in expected):
                yield torch.atleast_2d(rows), torch.atleast_2d(expected[position])


def model_difference(checkpoint, other):
    tokens = list(range(300))
    return _errors([[reference_for(Path(each)).run(tokens)[0] for each in (checkpoint, other)]])


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    for line in sys.stdin:
        name, *arguments = json.loads(line)
        questions = (logit_error, resumed_error, draft_error, difference, model_difference)
        questions += (resumed_difference, resumed_draft_difference, selection_error)
        print(json.dumps({each.__name__: each for each in questions}[name](*arguments)), flush=True)
