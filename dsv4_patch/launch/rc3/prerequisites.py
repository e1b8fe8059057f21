"""Rules about what 0.13.0rc3 needs in order to start its own V4 code."""

from collections.abc import Iterator

from dsv4_patch.launch.facts import LaunchFacts
from dsv4_patch.launch.finding import Finding, error
from dsv4_patch.launch.rule import Stage, rule, v4
from dsv4_patch.overlay.source import Upstream

_PATCH = "v4-prerequisites"
_VARIABLE = "USE_MULTI_BLOCK_POOL"
_FOLDERS_MISSING_FROM_WHEEL = ("transformers_utils", "models/layer")

BROKEN_WHEEL = error(
    "this is the PyPI wheel of vllm-ascend 0.13.0rc3, which lacks vllm_ascend/transformers_utils "
    "and vllm_ascend/models/layer",
    "use the official image, or copy those folders from the sdist",
)


def is_broken_wheel(upstream: Upstream) -> bool:
    package = upstream.roots["vllm_ascend"]
    return not all((package / folder).is_dir() for folder in _FOLDERS_MISSING_FROM_WHEEL)


def _unless_another_model(facts: LaunchFacts) -> bool:
    return facts.is_v4 is not False


def _needs_the_missing_folders(facts: LaunchFacts) -> bool:
    return _unless_another_model(facts) or facts.options.get(_VARIABLE) == "1"


@rule(
    _needs_the_missing_folders,
    enforced_by=_PATCH,
    stage=Stage.ARGUMENTS,
    holds_without_patch=True,
    areas=("install",),
)
def broken_wheel(facts: LaunchFacts) -> Iterator[Finding]:
    if is_broken_wheel(facts.release.upstream):
        yield BROKEN_WHEEL


@rule(
    _unless_another_model,
    enforced_by=_PATCH,
    stage=Stage.ARGUMENTS,
    holds_without_patch=True,
    areas=("install",),
)
def rc3_on_a5(facts: LaunchFacts) -> Iterator[Finding]:
    """The cache spec for that card has misspelt keywords, and a layout that no op reads."""
    if facts.card == "A5":
        cause = "this release cannot run DeepSeek-V4 on an Ascend 950"
        yield error(cause, "use vllm-ascend 0.23.0 or later")


@rule(v4, enforced_by=_PATCH, stage=Stage.ARGUMENTS, holds_without_patch=True)
def multi_block_pool(facts: LaunchFacts) -> Iterator[Finding]:
    """The overlay cannot set the variable itself.

    It is read before the model is known, and changes the KV cache and the Mooncake connector of
    every other model.
    """
    if not facts.options.number(_VARIABLE, 0):
        cause = f"on this release, DeepSeek-V4 needs {_VARIABLE}"
        yield error(cause, f"export {_VARIABLE}=1", absent=True)
