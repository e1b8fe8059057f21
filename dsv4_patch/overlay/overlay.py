"""Keeps the live symbols of one process in step with its patches."""

import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

from dsv4_patch.overlay.declaration import Edit, Guards, Patch
from dsv4_patch.overlay.instances import swapped
from dsv4_patch.overlay.lock import Lock
from dsv4_patch.overlay.matching import State, Verdict, match, unknown_build
from dsv4_patch.overlay.settings import SKIP, SWITCH, Settings
from dsv4_patch.overlay.site import Site
from dsv4_patch.overlay.source import Upstream
from dsv4_patch.overlay.trials import Moment
from dsv4_patch.overlay.wrappers import why_wrapt_fails


class Overlay:
    def __init__(
        self, patches: Sequence[Patch], settings: Settings, upstream: Upstream, lock: Lock
    ) -> None:
        self.patches = patches
        self.settings = settings
        self.upstream = upstream
        # Once a patch has failed to apply, this is called after each import of a target.
        self.after_failure: Callable[[], object] = lambda: None
        self._has_failed = False
        self._lock = lock
        # What the settings and the source say, which is the same in every process of a server.
        self._verdicts: dict[Patch, Verdict] = {}
        # What this process has found out since, from a failure, a probe or a check.
        self._outcomes: dict[Patch, Verdict] = {}
        self._suspended: Patch | None = None
        self._importing: set[str] = set()
        self._half_built: set[str] = set()
        self._mutex = threading.RLock()
        self._requests = 0
        edits = [edit for patch in patches for edit in patch.edits]
        self._sites = {(edit.target, edit.key): Site(edit.target, edit.key) for edit in edits}
        self._watched = {name for edit in edits for name in (edit.target.module, edit.after)}

    @contextmanager
    def importing(self, module: str) -> Iterator[None]:
        """Wraps a module's execution, and then applies the edits that waited for that module.

        Meanwhile, edits that are declared `after` the module are removed. So the module patches the
        original, and our edit ends up outermost. Edits to the module itself are removed too, for
        the case of a reload.
        """
        if module not in self._watched:
            yield
            return
        self._importing.add(module)
        self._half_built.add(module)
        try:
            self.synchronise()
            yield
            self._half_built.discard(module)
        finally:
            self._importing.discard(module)
            self.synchronise()
        if self._has_failed:
            self.after_failure()

    def synchronise(self) -> None:
        """Applies every edit whose target is imported, and removes every other."""
        with self._mutex:
            self._requests += 1
            # Making an edit may import a watched module. That asks for another pass, afterwards.
            if self._requests > 1:
                return
            try:
                while self._requests:
                    for patch in self.patches:
                        if patch is not self._suspended:
                            self._synchronise(patch)
                    self._requests -= 1
            finally:
                self._requests = 0

    def named(self, name: str) -> Patch:
        (patch,) = (patch for patch in self.patches if patch.name == name)
        return patch

    def changes_workers(self, config: object) -> bool:
        """Whether more than the front end is patched for the server with this VllmConfig."""
        return any(p.affects(config) for p in self.patches if p.is_in_the_engine)

    def stops_servers(self, patch: Patch) -> bool:
        """Whether the servers that the patch affects must stop, because it is not applied."""
        state = self.verdict(patch).state
        if state in (State.DRIFTED, State.OVERWRITTEN):
            return patch.guards is Guards.CORRECTNESS or self.settings.asks_for(patch)
        return state is State.UNVERIFIED and patch.guards is Guards.CORRECTNESS

    def undo(self, name: str) -> None:
        with self._mutex:
            self._withdraw(self.named(name), Verdict(State.OFF, "undone"))

    def run_trials(self, moment: Moment, live: object, config: object) -> list[Patch]:
        """Runs this moment's probes and checks, for the patches that this server needs.

        Returns the patches whose probes it ran.
        """
        probed = []
        for patch in self.patches:
            verdict = self._current(patch)
            if verdict.state is not State.PENDING or not patch.affects(config):
                continue
            if verdict.awaits_probe and patch.probe and patch.probe.moment is moment:
                probed.append(patch)
            try:
                outcome = self._probe(patch, live) if patch in probed else verdict
                if outcome.state is State.PENDING:
                    outcome = _failed_check(patch, moment, live) or outcome
            except Exception as error:
                outcome = unknown_build(f"trying it at start-up failed: {error!r}")
            if outcome.state is State.PENDING:
                self._outcomes[patch] = outcome
            else:
                self._withdraw(patch, outcome)
        return probed

    def verdict(self, patch: Patch) -> Verdict:
        static = self._current(patch)
        if patch.carries_settings and "all" in self.settings.skipped:
            return Verdict(State.OFF, f"skipped by {SKIP}, except that workers get that setting")
        if static.state is not State.PENDING:
            return static
        waiting = []
        for edit in self.upstream.edits(patch):
            site = self._sites[edit.target, edit.key]
            if edit not in site.edits:
                waiting.append(edit.target.module)
            elif not site.is_ours():
                return Verdict(State.OVERWRITTEN, f"other code has replaced {edit.target}")
        for instance_edit in patch.instance_edits:
            if instance_edit.is_overwritten():
                return Verdict(State.OVERWRITTEN, f"other code has replaced {instance_edit}")
        if waiting:
            return static._replace(reason=f"{static.reason}; waits for {waiting[0]}")
        return static._replace(state=State.APPLIED)

    def has_edits_in_place(self, patch: Patch) -> bool:
        return any(edit in self._sites[edit.target, edit.key].edits for edit in patch.edits)

    def _probe(self, patch: Patch, live: object) -> Verdict:
        assert patch.probe
        if patch.probe.is_whole_fault:
            with self._without(patch):
                if not patch.probe.observe(live):
                    return Verdict(State.NOT_NEEDED, "its probe finds no fault")
        if fault := patch.probe.observe(live):
            return unknown_build(f"its probe fails even with the patch: {fault}")
        return Verdict(State.PENDING, "its probe has passed")

    @contextmanager
    def _without(self, patch: Patch) -> Iterator[None]:
        # An import must not put the patch back meanwhile.
        with swapped(self, "_suspended", patch), ExitStack() as stack:
            for site in {self._sites[edit.target, edit.key] for edit in patch.edits}:
                if not set(site.edits).isdisjoint(patch.edits):
                    stack.enter_context(site.without(patch.edits))
            for instance_edit in patch.instance_edits:
                stack.enter_context(instance_edit.suspended())
            yield

    def _synchronise(self, patch: Patch) -> None:
        for edit in patch.edits:
            try:
                is_wanted = self._is_ready(edit) and self._current(patch).state is State.PENDING
                self._set(edit, is_wanted and edit in self.upstream.edits(patch))
            except Exception as error:
                # Other models must still start. The launch check stops those that need it.
                reason = f"applying it to {edit.target} failed: {error!r}"
                self._has_failed = True
                self._withdraw(patch, Verdict(State.DRIFTED, reason))

    def _current(self, patch: Patch) -> Verdict:
        return self._outcomes.get(patch) or self._static_verdict(patch)

    def _static_verdict(self, patch: Patch) -> Verdict:
        if patch not in self._verdicts:
            why_off = self.settings.why_off(patch)
            verdict = Verdict(State.OFF, why_off) if why_off else self._match(patch)
            if verdict.state is State.PENDING and not self.settings.switched_on:
                verdict = Verdict(State.OFF, f"{verdict.reason}; {SWITCH} is not 1")
            for base in (each for each in self.patches if each.name in patch.builds_on):
                if verdict.state is State.PENDING and not self.fits(base):
                    verdict = Verdict(State.OFF, f"it builds on {base.name}, which is not applied")
            self._verdicts[patch] = verdict
        return self._verdicts[patch]

    def _match(self, patch: Patch) -> Verdict:
        try:
            verdict = match(patch, self.upstream, self._lock)
        except Exception as error:
            return Verdict(State.DRIFTED, f"checking its targets failed: {error!r}")
        if verdict.state is State.PENDING and patch.needs_wrapt and (cause := why_wrapt_fails()):
            return Verdict(State.DRIFTED, cause)
        return verdict

    def fits(self, patch: Patch) -> bool:
        """Whether the patch is on, or was until its probe found no fault in this process."""
        return self._static_verdict(patch).state is State.PENDING

    def _is_ready(self, edit: Edit) -> bool:
        module = edit.target.module
        is_built = module in sys.modules and module not in self._half_built
        return is_built and edit.after not in self._importing

    def _set(self, edit: Edit, wanted: bool) -> None:
        site = self._sites[edit.target, edit.key]
        if (edit in site.edits) != wanted:
            others = [each for each in site.edits if each is not edit]
            site.set_edits([*others, edit] if wanted else others)

    def _withdraw(self, patch: Patch, verdict: Verdict) -> None:
        self._outcomes[patch] = verdict
        if verdict.state is not State.NOT_NEEDED:
            self._verdicts[patch] = verdict
        for edit in patch.edits:
            self._set(edit, wanted=False)
        for instance_edit in reversed(patch.instance_edits):
            instance_edit.undo()


def _failed_check(patch: Patch, moment: Moment, live: object) -> Verdict | None:
    for check in patch.effect_checks:
        if check.moment is moment and (problem := check.observe(live)):
            return unknown_build(f"it has not taken effect: {problem}")
    return None
