"""Checks the packages of this Python."""

import os
import site
from collections.abc import Iterator, Mapping
from pathlib import Path

from packaging.version import InvalidVersion, Version

from dsv4_patch import boot
from dsv4_patch.kernels.package import Build, UnusablePackage, installed_package
from dsv4_patch.launch.rc3.requirements import BROKEN_WHEEL, NOT_ON_A5, is_broken_wheel
from dsv4_patch.overlay.matching import State
from dsv4_patch.overlay.overlay import Overlay
from dsv4_patch.overlay.releases import RC3_MARKER
from dsv4_patch.overlay.settings import SWITCH, Settings, is_switched_on
from dsv4_patch.overlay.source import installed_version, installed_versions
from dsv4_patch.overlay.start_up import BROKEN
from dsv4_patch.tools.doctor.finding import Finding, error, note, warning
from dsv4_patch.tools.doctor.server import Server
from dsv4_patch.tools.doctor.soc import Soc, built_for, family_of
from dsv4_patch.tools.doctor.stand_in import vllm_config_of
from dsv4_patch.tools.doctor.vocabulary import Vocabulary

_KERNEL_FOLDERS = "_cann_ops_custom/vendors/*/op_impl/ai_core/tbe/kernel/ascend*"
# Every release's V4 calls these.
_V4_OPS = ("compressor", "hc_post")
_REBUILD = "use the official image for this card, or build vllm-ascend with its SOC_VERSION"


def check_install(server: Server) -> Iterator[Finding]:
    source, overlay, soc = server.source, server.overlay, server.soc
    roots = source.upstream.roots
    if "vllm" not in roots:
        yield error("vllm is not installed in this Python", "run doctor inside the serving image")
        return
    versions = installed_versions()
    yield note(", ".join(f"{name} {version}" for name, version in versions.items() if version))
    if "vllm_ascend" in roots:
        yield from _pairing(source, versions)
        yield from _model(source, soc)
        yield from _custom_ops(roots["vllm_ascend"], built_for(source.upstream), soc)
    else:
        yield warning(
            "vllm-ascend is not installed, so only the front end is patched",
            "for an NPU, use a vllm-ascend image",
        )
    yield from _hook(overlay.settings)
    yield from _patches(overlay, vllm_config_of(server))
    if soc and server.is_patched("fused-kernels"):
        yield from _op_package(soc)


def _pairing(source: Vocabulary, versions: Mapping[str, str | None]) -> Iterator[Finding]:
    try:
        vllm, ascend = (Version(versions[name] or "") for name in ("vllm", "vllm-ascend"))
    except InvalidVersion:
        yield warning("the pairing is not checked, as a version is missing", "install both by pip")
        return
    # vllm-ascend names each vllm that it has code for.
    partners = {ascend.base_version, *source.partner_versions}
    if vllm.base_version in partners:
        return
    cause = f"vllm-ascend {ascend} is for vllm {' or '.join(sorted(partners))}, and this is {vllm}"
    cure = "install that vllm, or use an official image"
    is_near = any(Version(each).release[:2] == vllm.release[:2] for each in partners)
    is_checkout = vllm.is_devrelease or ascend.is_devrelease
    yield warning(cause, cure) if is_near or is_checkout else error(cause, cure)


def _model(source: Vocabulary, soc: Soc | None) -> Iterator[Finding]:
    if not source.has("vllm_ascend.models.deepseek_v4"):
        yield error(
            "this vllm-ascend has no DeepSeek-V4 model", "use 0.13.0rc3, or 0.20.2rc1 or later"
        )
    elif source.has(RC3_MARKER):
        if is_broken_wheel(source.upstream.roots["vllm_ascend"]):
            yield error(*BROKEN_WHEEL)
        if soc and soc.family == "A5":
            yield error(*NOT_ON_A5)
    if soc and soc.family == "310P":
        yield error("an Ascend 310P has none of DeepSeek-V4's ops", "use an A2, A3 or 950")


def _custom_ops(package: Path, build: str | None, soc: Soc | None) -> Iterator[Finding]:
    folders = {family_of(each.name) or each.name: each for each in package.glob(_KERNEL_FOLDERS)}
    if soc:
        yield note(f"the card is taken to be an {soc.family}, by {soc.evidence}")
    if soc and build and build != soc.family:
        yield error(f"vllm-ascend was built for an {build}, and not an {soc.family}", _REBUILD)
    if not folders or not any(package.glob("vllm_ascend_C*.so")):
        lost = "vllm_ascend_C" if folders else "_cann_ops_custom"
        yield error(
            f"vllm-ascend's custom ops are missing: {package / lost} is not built", _REBUILD
        )
    elif soc and soc.family not in folders:
        built = ", ".join(f"{family} ({folder.name})" for family, folder in folders.items())
        yield error(f"the custom ops were built for {built}, and not for {soc.family}", _REBUILD)
    elif soc and (missing := [op for op in _V4_OPS if not (folders[soc.family] / op).is_dir()]):
        yield error(f"the custom ops lack {' and '.join(missing)}", _REBUILD)


def _hook(settings: Settings) -> Iterator[Finding]:
    if not settings.switched_on:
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


def _patches(overlay: Overlay, config: object) -> Iterator[Finding]:
    verdicts = {patch: overlay.verdict(patch) for patch in overlay.patches}
    for patch, (state, reason) in verdicts.items():
        cause = f"{patch.name} is {state.value}: {reason}. Without it, {patch.symptom[:-1]}"
        if state in BROKEN:
            cure = f"revert local edits, or set {overlay.settings.also_skipping([patch.name])}"
        elif state is State.UNVERIFIED and patch.affects(config):
            cure = "use a release that docs/support.md lists for it"
        else:
            continue
        is_needed = overlay.settings.switched_on and patch.affects(config)
        stops = is_needed and overlay.stops_servers(patch)
        yield error(cause, cure) if stops else warning(cause, cure)
    states = [verdict.state for verdict in verdicts.values()]
    counts = (f"{states.count(each)} {each.value}" for each in State if each in states)
    yield note(f"patches: {', '.join(counts)}")


def _op_package(soc: Soc) -> Iterator[Finding]:
    if not installed_version("triton-ascend"):
        yield warning("fused-kernels needs triton-ascend, so each stays off", "install it")
        return
    try:
        installed_package(Build.here(soc.family))
    except UnusablePackage as problem:
        yield warning(str(problem), "build it again with scripts/build-ops, or uninstall it")
