"""Runs one scenario with one client against a server, and judges it."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from devkit.clients.client import Client
from devkit.clients.losses import COMPACTS, OURS, Loss, Tokenizer, losses
from devkit.clients.model import Model, Prompt
from devkit.clients.recorder import Exchange, recording
from devkit.clients.scenarios import Scenario
from devkit.clients.workspace import Failure, Workspace


@dataclass(frozen=True)
class Result:
    turns: int
    longest_prompt: int
    losses: Sequence[Loss]
    faults: Sequence[str]

    HEADINGS = f"{'':6}{'turns':>6}{'longest':>9}{'lost':>8}  because the client"

    def __str__(self) -> str:
        by_cause: Counter[str] = Counter()
        for loss in self.losses:
            by_cause["does nothing" if loss.cause == OURS else loss.cause] += loss.tokens
        causes = ", ".join(f"{cause} ({tokens:,})" for cause, tokens in by_cause.items())
        verdict = "FAIL" if self.faults else "ok"
        row = f"{verdict:6}{self.turns:6}{self.longest_prompt:9,}{by_cause.total():8,}  {causes}"
        return "\n    ".join([row.rstrip(), *self.faults])


def trial(
    client: Client, kind: type[Scenario[Any]], url: str, tokenizer: Tokenizer, folder: Path
) -> Result:
    scenario = kind(client, Workspace(folder, kind.told_window))
    model = Model(scenario.play, client.main_tool)
    failure = None
    with recording(url, lambda ids: model.answer(Prompt(tokenizer.decode(ids)))) as exchanges:
        try:
            scenario.use()
        except Failure as raised:
            failure = raised
    _save(exchanges, tokenizer, folder)
    # When the model gives up, the client's failure is only the consequence.
    failure = model.failure or failure
    lost = list(losses(exchanges, tokenizer))
    faults = [str(failure)] if failure else []
    faults += [*errors(exchanges, kind.has_refusals), *unexcused(lost, client.rewrites)]
    turns = [each for each in exchanges if each.reply and not each.reply.is_aside]
    return Result(len(turns), max((len(each.prompt) for each in turns), default=0), lost, faults)


def errors(exchanges: Sequence[Exchange], has_refusals: bool) -> Iterator[str]:
    """Clients retry some errors and hide others, so a loop can finish in spite of them."""
    for each in exchanges:
        if each.request and each.status >= 400 and not (has_refusals and each.status == 400):
            yield f"{each.path} got a {each.status}: {each.response[:400].decode(errors='replace')}"


def unexcused(lost: Sequence[Loss], rewrites: Sequence[str]) -> Iterator[str]:
    """A new kind of rewriting fails too: a client also drops what it cannot read in our reply."""
    known = {COMPACTS, *rewrites}
    for loss in lost:
        if loss.cause not in known:
            # One example of each cause is enough.
            known.add(loss.cause)
            cause = loss.cause if loss.cause == OURS else f"it is not known that it {loss.cause}"
            yield f"{cause}: {loss.before!r} became {loss.after!r}"


def _save(exchanges: Sequence[Exchange], tokenizer: Tokenizer, folder: Path) -> None:
    for index, each in enumerate(exchanges):
        (folder / f"{index:02}-request.json").write_bytes(each.request)
        (folder / f"{index:02}-response-{each.status}.txt").write_bytes(each.response)
        if each.reply:
            text = tokenizer.decode(each.prompt) + each.reply.script
            (folder / f"{index:02}-prompt-and-reply.txt").write_text(text)
