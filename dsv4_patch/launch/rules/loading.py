"""Rules about loading the model's code and weights."""

from collections.abc import Iterator

from dsv4_patch.launch.facts import LaunchFacts
from dsv4_patch.launch.finding import Finding, error, warning
from dsv4_patch.launch.rule import rule, v4
from dsv4_patch.launch.traits import Trait
from dsv4_patch.overlay.settings import SWITCH

_THREADS = "--model-loader-extra-config.enable_multithread_load"


@rule(v4)
def upstream_v4_switch(facts: LaunchFacts) -> Iterator[Finding]:
    """vllm-ascend 0.20.2rc1 reads the overlay's variable too."""
    if SWITCH in facts.release.variables and facts.options.get(SWITCH, "0").strip() == "0":
        cause = f"this release applies its own DeepSeek-V4 patches only with {SWITCH}"
        yield error(cause, f"export {SWITCH}=1", absent=True)


@rule()
def multithread_load_type(facts: LaunchFacts) -> Iterator[Finding]:
    value = facts.options.get(_THREADS, False)
    if isinstance(value, bool):
        return
    cause = f"enable_multithread_load is {value!r}, and not a boolean"
    fix = "write true or false without quotes"
    if facts.release.has(Trait.THREADS_MUST_BE_BOOLEAN):
        yield error(f"{cause}, which this vllm refuses", fix)
    else:
        yield warning(f"{cause}: any string counts as true, and vllm 0.24 refuses it", fix)


@rule()
def multithread_load_strategy(facts: LaunchFacts) -> Iterator[Finding]:
    strategy = facts.options.get("--safetensors-load-strategy", "lazy")
    if strategy != "lazy" and facts.options.get(_THREADS):
        cause = f"enable_multithread_load does not work with --safetensors-load-strategy {strategy}"
        is_refused = facts.release.has(Trait.THREADS_NEED_LAZY_LOADING)
        yield (error if is_refused else warning)(cause, "remove one of them")
