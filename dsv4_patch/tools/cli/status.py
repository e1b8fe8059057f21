"""Show each patch's state in this install, and why."""

import argparse
from typing import Any

from dsv4_patch import boot
from dsv4_patch.overlay import Patch
from dsv4_patch.overlay.overlay import Overlay
from dsv4_patch.overlay.process import load_overlay
from dsv4_patch.overlay.settings import SWITCH, SettingsError
from dsv4_patch.overlay.source import installed_versions
from dsv4_patch.overlay.start_up import BROKEN
from dsv4_patch.tools.build_facts import describe_build, describe_mismatch
from dsv4_patch.tools.report import CouldNotRun, Report, table

_NO_HOOK = (
    "is set, but the import hook is not active, so nothing will be applied. Install with plain "
    "pip, not --target, and do not run python with -S"
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """`status` has no options of its own."""


def run(arguments: argparse.Namespace) -> Report:
    try:
        overlay = load_overlay()
    except SettingsError as error:
        raise CouldNotRun(error) from None
    verdicts = {patch: overlay.verdict(patch) for patch in overlay.patches}
    versions = installed_versions()
    switched_on, hooked = overlay.settings.switched_on, boot.is_installed()
    if not switched_on:
        switch = "is not 1, so the overlay is off"
    else:
        switch = "is set: pending patches apply as vllm is imported" if hooked else _NO_HOOK
    rows = [(patch.name, each.state.value, each.reason) for patch, each in verdicts.items()]
    lines = (
        ", ".join(f"{name} {version or 'not installed'}" for name, version in versions.items()),
        f"{SWITCH} {switch}.\n",
        table([("PATCH", "STATE", "WHY"), *rows]),
    )
    is_broken = any(
        each.state in BROKEN or overlay.stops_servers(patch) for patch, each in verdicts.items()
    )
    document: dict[str, Any] = {"versions": versions, "switched_on": switched_on, "hook": hooked}
    if arguments.json:
        patches = [_describe(overlay, patch) for patch in overlay.patches]
        document |= {"build": describe_build(overlay.upstream), "patches": patches}
    return Report(
        document, "\n".join(lines), has_findings=is_broken or (switched_on and not hooked)
    )


def _describe(overlay: Overlay, patch: Patch) -> dict[str, Any]:
    verdict = overlay.verdict(patch)
    is_undecided = verdict.is_unknown_build or verdict.awaits_probe
    return {
        "name": patch.name,
        "state": verdict.state.value,
        "reason": verdict.reason,
        "evidence": patch.evidence,
        "awaits_probe": verdict.awaits_probe,
        "groups": sorted(patch.names - {patch.name, "all"}),
        "guards": patch.guards.value,
        "symptom": patch.symptom,
        "targets": _targets(overlay, patch),
        "instance_targets": [str(edit) for edit in patch.instance_edits],
        "releases": patch.releases,
        "upstream": patch.upstream,
        "delete_when": patch.delete_when,
        "found": describe_mismatch(patch, overlay.upstream) if is_undecided else None,
    }


def _targets(overlay: Overlay, patch: Patch) -> list[str]:
    try:
        return [str(edit.target) for edit in overlay.upstream.edits(patch)]
    # The patch's own verdict names the file.
    except SyntaxError:
        return []
