"""Show each patch's state in this install, and why."""

import argparse

from dsv4_patch import boot
from dsv4_patch.overlay.process import load_overlay
from dsv4_patch.overlay.settings import SWITCH, SettingsError
from dsv4_patch.overlay.source import installed_versions
from dsv4_patch.overlay.start_up import BROKEN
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
    patches = [
        {
            "name": patch.name,
            "state": verdict.state.value,
            "reason": verdict.reason,
            "groups": sorted(patch.names - {patch.name, "all"}),
            "guards": patch.guards.value,
            "symptom": patch.symptom,
            "targets": [str(edit.target) for edit in overlay.upstream.edits(patch)],
            "instance_targets": [str(edit) for edit in patch.instance_edits],
            "releases": patch.releases,
            "upstream": patch.upstream,
            "delete_when": patch.delete_when,
        }
        for patch, verdict in verdicts.items()
    ]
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
    return Report(
        {"versions": versions, "switched_on": switched_on, "hook": hooked, "patches": patches},
        "\n".join(lines),
        has_findings=is_broken or (switched_on and not hooked),
    )
