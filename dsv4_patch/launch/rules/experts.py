"""Rules about the kernels of the routed experts, some of which cannot apply V4's SwiGLU limit."""

from collections.abc import Iterator

from dsv4_patch.checkpoint.number_format import FLOAT, takes_int8_activations
from dsv4_patch.launch.facts import LaunchFacts
from dsv4_patch.launch.finding import Finding, error, warning
from dsv4_patch.launch.rule import LAUNCH_OR_CHECKPOINT, rule
from dsv4_patch.launch.traits import Trait

_PATCH = "routed-expert-limit"


def v4_with_swiglu_limit(facts: LaunchFacts) -> bool | None:
    return facts.is_v4 and facts.has_swiglu_limit


@rule(v4_with_swiglu_limit, enforced_by=_PATCH, areas=LAUNCH_OR_CHECKPOINT)
def int8_experts_on_a5(facts: LaunchFacts) -> Iterator[Finding]:
    """vllm-ascend's clamping ops are not built for the Ascend 950.

    CANN has an op of the same name, but it reads the clamping mode as "interleaved columns".
    """
    if facts.card == "A5" and takes_int8_activations(facts.expert_formats):
        yield error(
            "the experts take int8 activations, for which an Ascend 950 has no op that applies "
            "DeepSeek-V4's SwiGLU limit",
            "use DeepSeek's own FP8 and FP4 checkpoint, or an MXFP conversion",
        )


@rule(v4_with_swiglu_limit, enforced_by=_PATCH, areas=LAUNCH_OR_CHECKPOINT)
def float_experts_in_fused_mc2(facts: LaunchFacts) -> Iterator[Finding]:
    if facts.feature("enable_fused_mc2") in (1, "1") and FLOAT in facts.expert_formats:
        yield warning(
            "enable_fused_mc2=1 is switched off, as its kernel for unquantised experts applies no "
            "SwiGLU limit",
            "remove it, or use a W8A8 or W4A8 conversion",
        )


@rule(v4_with_swiglu_limit, enforced_by=_PATCH, holds_without_patch=True)
def fused_decode_op(facts: LaunchFacts) -> Iterator[Finding]:
    yield from fused_decode_findings(facts, _PATCH)


def fused_decode_findings(facts: LaunchFacts, patch: str) -> Iterator[Finding]:
    """Reports fused MC2 = 2, whose op has no SwiGLU limit. `patch` is the one that avoids it."""
    if not facts.release.has(Trait.FUSED_DECODE_OP) or facts.feature("enable_fused_mc2") != 2:
        return
    cause = "the decode op of fused MC2 = 2 applies no SwiGLU limit"
    if facts.is_patched(patch):
        yield warning(f"{cause}, so the overlay runs plain MC2 in its place", "use 1 or 0")
    else:
        yield error(f"{cause}, which changes the model's output", "use 1 or 0")


@rule()
def fused_mc2_with_overlap(facts: LaunchFacts) -> Iterator[Finding]:
    if (
        facts.feature("enable_fused_mc2")
        and facts.feature("multistream_overlap_shared_expert")
        and facts.release.has(Trait.FUSED_MC2_STOPS_OVERLAP)
    ):
        yield warning(
            "fused MC2 (enable_fused_mc2) switches multistream_overlap_shared_expert off",
            "remove one of them",
        )
