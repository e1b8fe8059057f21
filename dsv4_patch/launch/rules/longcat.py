"""Rules for LongCat-Flash and LongCat-Flash-Lite."""

from collections.abc import Iterator

from dsv4_patch.launch.facts import LaunchFacts
from dsv4_patch.launch.finding import Finding, error
from dsv4_patch.launch.rule import Stage, rule
from dsv4_patch.launch.traits import Trait
from dsv4_patch.models.longcat import FLASH, LITE
from dsv4_patch.overlay.matching import State


def _lite(facts: LaunchFacts) -> bool:
    return LITE in facts.architectures


def _flash_or_lite(facts: LaunchFacts) -> bool:
    return _lite(facts) or FLASH in facts.architectures


_release_rule = rule(
    _flash_or_lite, enforced_by="longcat-check", stage=Stage.ARGUMENTS, holds_without_patch=True
)
_ngram_rule = rule(_lite, enforced_by="longcat-ngram", stage=Stage.ARGUMENTS)


@_release_rule
def longcat_release(facts: LaunchFacts) -> Iterator[Finding]:
    if found := _wrong_release(facts):
        yield found


@_release_rule
def longcat_drafter(facts: LaunchFacts) -> Iterator[Finding]:
    runs_patched = facts.release.has(Trait.OWN_MLA_CONSTRUCTOR) and not _wrong_release(facts)
    if runs_patched and facts.own_drafter:
        yield error("vllm-ascend cannot build LongCat's drafter", 'use "method": "ngram", or none')


@_ngram_rule
def longcat_lite_runner(facts: LaunchFacts) -> Iterator[Finding]:
    if facts.asks_for_v2_runner:
        yield error("LongCat-Flash-Lite runs on the V1 runner", "unset VLLM_USE_V2_MODEL_RUNNER")


@_ngram_rule
def longcat_lite_prompt_embeds(facts: LaunchFacts) -> Iterator[Finding]:
    if facts.options.get("--enable-prompt-embeds"):
        yield error("LongCat-Flash-Lite embeds token ids itself", "remove --enable-prompt-embeds")


def _wrong_release(facts: LaunchFacts) -> Finding | None:
    if _lite(facts) and _is_not_for_this_release(facts, "longcat-ngram"):
        return error("LongCat-Flash-Lite runs only on vllm-ascend 0.26.0rc1", "use that release")
    # vllm-ascend's own constructor for MLA attention cannot build a LongCat without our patches.
    needs_patches = facts.release.has(Trait.OWN_MLA_CONSTRUCTOR)
    if needs_patches and _is_not_for_this_release(facts, "longcat-zero-experts"):
        return error("this release cannot run LongCat-Flash", "use vllm-ascend 0.26.0rc1 or 0.23.0")
    return None


def _is_not_for_this_release(facts: LaunchFacts, patch: str) -> bool:
    """A drifted patch does not count, as launch-check reports it. Nor does a skipped one."""
    state = facts.overlay.verdict(facts.overlay.named(patch)).state
    return state in (State.UNSUPPORTED, State.UNVERIFIED)
