"""Keeps the live symbols of one process in step with its patches."""

import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from dsv4_patch.overlay.declaration import Edit, Guards, Patch
from dsv4_patch.overlay.lock import Lock
from dsv4_patch.overlay.matching import State, Verdict, match
from dsv4_patch.overlay.settings import SKIP, SWITCH, Settings
from dsv4_patch.overlay.site import Site
from dsv4_patch.overlay.source import Upstream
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
        self._verdicts: dict[Patch, Verdict] = {}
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
                        self._synchronise(patch)
                    self._requests -= 1
            finally:
                self._requests = 0

    def named(self, name: str) -> Patch:
        (patch,) = (patch for patch in self.patches if patch.name == name)
        return patch

    def changes_workers(self, config: object) -> bool:
        """Whether more than the front end is patched for the server with this VllmConfig."""
        return any(p.affects(config) for p in self.patches if p.area not in ("", "frontend"))

    def stops_servers(self, patch: Patch) -> bool:
        """Whether the servers that the patch affects must stop, because it is not applied."""
        state = self.verdict(patch).state
        if state in (State.DRIFTED, State.OVERWRITTEN):
            return patch.guards is Guards.CORRECTNESS or self.settings.asks_for(patch)
        return state is State.UNVERIFIED and patch.guards is Guards.CORRECTNESS

    def undo(self, name: str) -> None:
        with self._mutex:
            self._withdraw(self.named(name), Verdict(State.OFF, "undone"))

    def verdict(self, patch: Patch) -> Verdict:
        static = self._static_verdict(patch)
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
            return Verdict(State.PENDING, f"{static.reason}; waits for {waiting[0]}")
        return Verdict(State.APPLIED, static.reason)

    def _synchronise(self, patch: Patch) -> None:
        for edit in patch.edits:
            try:
                is_wanted = self._is_ready(edit) and self.fits(patch)
                self._set(edit, is_wanted and edit in self.upstream.edits(patch))
            except Exception as error:
                # Other models must still start. The launch check stops those that need it.
                reason = f"applying it to {edit.target} failed: {error!r}"
                self._has_failed = True
                self._withdraw(patch, Verdict(State.DRIFTED, reason))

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
        self._verdicts[patch] = verdict
        for edit in patch.edits:
            self._set(edit, wanted=False)
        for instance_edit in reversed(patch.instance_edits):
            instance_edit.undo()
