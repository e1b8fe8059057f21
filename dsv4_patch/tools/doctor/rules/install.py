"""Checks the packages of this Python."""

import os
import site
from collections.abc import Iterator
from pathlib import Path

from packaging.version import InvalidVersion, Version

from dsv4_patch import boot
from dsv4_patch.kernels.package import Build, UnusablePackage, installed_package
from dsv4_patch.launch.finding import Finding, error, note, warning
from dsv4_patch.launch.rule import rule
from dsv4_patch.overlay.matching import State
from dsv4_patch.overlay.settings import SWITCH, is_switched_on
from dsv4_patch.overlay.source import installed_version, installed_versions
from dsv4_patch.overlay.start_up import BROKEN, is_missed, ways_on
from dsv4_patch.tools.doctor.card import built_for, family_of
from dsv4_patch.tools.doctor.facts import DoctorFacts

_KERNEL_FOLDERS = "_cann_ops_custom/vendors/*/op_impl/ai_core/tbe/kernel/ascend*"
# V4 calls these ops on every release.
_V4_OPS = ("compressor", "hc_post")
_REBUILD = "use the official image for this card, or build vllm-ascend with its SOC_VERSION"


_with_vllm = rule(needed_with="vllm", areas=("install",))
_with_vllm_ascend = rule(needed_with="vllm_ascend", areas=("install",))


@rule(needed_with=None, areas=("install",))
def packages(facts: DoctorFacts) -> Iterator[Finding]:
    roots = facts.release.upstream.roots
    if "vllm" not in roots:
        yield error("vllm is not installed in this Python", "run doctor inside the serving image")
        return
    versions = installed_versions()
    yield note(", ".join(f"{name} {version}" for name, version in versions.items() if version))
    if "vllm_ascend" not in roots:
        yield warning(
            "vllm-ascend is not installed, so only the front end is patched",
            "for an NPU, use a vllm-ascend image",
        )


@_with_vllm_ascend
def pairing(facts: DoctorFacts) -> Iterator[Finding]:
    versions = installed_versions()
    try:
        vllm, ascend = (Version(versions[name] or "") for name in ("vllm", "vllm-ascend"))
    except InvalidVersion:
        yield warning("the pairing is not checked, as a version is missing", "install both by pip")
        return
    partners = {ascend.base_version, *facts.release.partner_versions}
    if vllm.base_version in partners:
        return
    cause = f"vllm-ascend {ascend} is for vllm {' or '.join(sorted(partners))}, and this is {vllm}"
    fix = "install that vllm, or use an official image"
    is_near = any(Version(each).release[:2] == vllm.release[:2] for each in partners)
    is_checkout = vllm.is_devrelease or ascend.is_devrelease
    yield warning(cause, fix) if is_near or is_checkout else error(cause, fix)


@_with_vllm_ascend
def card_support(facts: DoctorFacts) -> Iterator[Finding]:
    if facts.card == "310P":
        yield error("an Ascend 310P has none of DeepSeek-V4's ops", "use an A2, A3 or 950")


@_with_vllm_ascend
def custom_ops(facts: DoctorFacts) -> Iterator[Finding]:
    upstream, card = facts.release.upstream, facts.card
    package, build = upstream.roots["vllm_ascend"], built_for(upstream)
    folders = {family_of(each.name) or each.name: each for each in package.glob(_KERNEL_FOLDERS)}
    if facts.found_card:
        yield note(f"the card is taken to be an {card}, by {facts.found_card.evidence}")
    if card and build and build != card:
        yield error(f"vllm-ascend was built for an {build}, and not an {card}", _REBUILD)
    if not folders or not any(package.glob("vllm_ascend_C*.so")):
        lost = "vllm_ascend_C" if folders else "_cann_ops_custom"
        yield error(
            f"vllm-ascend's custom ops are missing: {package / lost} is not built", _REBUILD
        )
    elif card and card not in folders:
        built = ", ".join(f"{family} ({folder.name})" for family, folder in folders.items())
        yield error(f"the custom ops were built for {built}, and not for {card}", _REBUILD)
    elif card and (missing := [op for op in _V4_OPS if not (folders[card] / op).is_dir()]):
        yield error(f"the custom ops lack {' and '.join(missing)}", _REBUILD)


@_with_vllm
def import_hook(facts: DoctorFacts) -> Iterator[Finding]:
    if not facts.overlay.settings.switched_on:
        yield warning(f"{SWITCH} is not 1, so the overlay is off", f"export {SWITCH}=1")
        return
    folders = [*site.getsitepackages(), site.getusersitepackages()]
    has_file = any(Path(folder, "dsv4_patch.pth").is_file() for folder in folders)
    # If only the script sets the variable, this process has not been hooked.
    if boot.is_installed() or (has_file and not is_switched_on(os.environ)):
        yield note("the import hook is active")
    else:
        yield error(
            f"{SWITCH} is set, but the import hook is not active, so nothing would be applied",
            "install with plain pip and not --target, and do not run python with -S",
        )


@_with_vllm
def patch_states(facts: DoctorFacts) -> Iterator[Finding]:
    overlay, config = facts.overlay, facts.vllm_config
    verdicts = {patch: overlay.verdict(patch) for patch in overlay.patches}
    for patch, verdict in verdicts.items():
        if verdict.state not in BROKEN and not (
            is_missed(overlay, patch) and patch.affects(config)
        ):
            continue
        problem = f"{patch.name} is {verdict.state.value}: {verdict.reason}"
        cause = f"{problem}. Without it, {patch.symptom[:-1]}"
        if verdict.state is State.UNSUPPORTED:
            fix = "use a release that docs/support.md lists for it"
        else:
            fix = ways_on(overlay, [patch])
        is_needed = overlay.settings.switched_on and patch.affects(config)
        stops = is_needed and overlay.stops_servers(patch)
        yield error(cause, fix) if stops else warning(cause, fix)
    states = [verdict.state for verdict in verdicts.values()]
    counts = (f"{states.count(each)} {each.value}" for each in State if each in states)
    yield note(f"patches: {', '.join(counts)}")


@_with_vllm
def op_package(facts: DoctorFacts) -> Iterator[Finding]:
    if not facts.card or not facts.is_patched("fused-kernels"):
        return
    if not installed_version("triton-ascend"):
        yield warning("fused-kernels needs triton-ascend, so its kernels stay off", "install it")
        return
    try:
        installed_package(Build.here(facts.card))
    except UnusablePackage as problem:
        yield warning(str(problem), "build it again with scripts/build-ops, or uninstall it")
