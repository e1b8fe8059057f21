"""Judges one release, and shows the result as text or as JSON."""

from collections.abc import Iterator, Sequence
from typing import Any

from devkit.compat import traits
from devkit.compat.drift import diffs
from devkit.compat.release import Release
from dsv4_patch.overlay import Patch
from dsv4_patch.overlay.declaration import V4
from dsv4_patch.overlay.lock import Lock
from dsv4_patch.overlay.matching import State, Verdict, match
from dsv4_patch.overlay.overlay import Overlay
from dsv4_patch.overlay.settings import Settings
from dsv4_patch.tools.report import table


class Report:
    def __init__(self, patches: Sequence[Patch], release: Release, lock: Lock) -> None:
        self._release, self._lock = release, lock
        self._verdicts = {patch: match(patch, release.upstream, lock) for patch in patches}
        by_default = Overlay(patches, Settings(switched_on=True), release.upstream, lock)
        self._stoppers = [p.name for p in patches if p.model == V4 and by_default.stops_servers(p)]
        self._rule_changes = list(traits.changes(release, patches, lock))

    @property
    def starts(self) -> bool:
        """Whether the source alone stops no V4 server that has the default settings."""
        return bool(self._release.model) and not self._stoppers

    @property
    def drifted(self) -> list[str]:
        return self._named("drifted") + (["launch rules"] if self._rule_changes else [])

    def as_json(self) -> dict[str, Any]:
        patches = [
            {
                "name": patch.name,
                "verdict": _word_for(verdict),
                "reason": verdict.reason,
                "evidence": patch.evidence,
                "guards": patch.guards.value,
                "opt_in": patch.opt_in_group is not None,
                "stops": patch.name in self._stoppers,
            }
            for patch, verdict in self._verdicts.items()
        ]
        return {
            "release": str(self._release),
            "model": self._release.model,
            "starts": self.starts,
            "patches": patches,
            "launch_rules": self._rule_changes,
        }

    def lines(self) -> Iterator[str]:
        release = self._release
        model = f"the V4 model is {release.model}" if release.model else "it has no V4 model"
        rows = [(p.name, _word_for(each), each.reason) for p, each in self._verdicts.items()]
        yield f"{release}: {model}\n\n{table([('PATCH', 'VERDICT', 'WHY'), *rows])}\n"
        for patch, verdict in self._verdicts.items():
            if verdict.state is State.DRIFTED:
                yield from (
                    f"{patch.name}:\n{each}\n" for each in diffs(patch, release, self._lock)
                )
        if waiting := self._named("probe"):
            yield f"A probe decides these as the server starts: {', '.join(waiting)}"
        if unverified := self._named("unverified"):
            yield f"Unverified, so they stay off there: {', '.join(unverified)}"
        if self._rule_changes:
            yield "The launch rules get other answers from this source:"
            yield from (f"  {change}" for change in self._rule_changes)
            yield "If these are only reworded or moved, update dsv4_patch/launch/traits.py."
        if self.starts:
            yield "Nothing in the source stops a V4 server."
        else:
            yield f"A V4 server stops on: {', '.join(self._stoppers) or 'the missing model'}"
        yield f"Drifted: {', '.join(self.drifted)}\n" if self.drifted else "Compatible\n"

    def _named(self, word: str) -> list[str]:
        return [patch.name for patch, each in self._verdicts.items() if _word_for(each) == word]


def _word_for(verdict: Verdict) -> str:
    if verdict.state is State.PENDING:
        return "probe" if verdict.awaits_probe else "fits"
    return str(verdict.state.value)
