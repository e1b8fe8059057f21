"""Rules about V4's drafters. Upstream finds most of these mistakes only once the weights load."""

from collections.abc import Collection, Iterator

from dsv4_patch.checkpoint.drafter import drafter_of, missing_copies
from dsv4_patch.launch.facts import LaunchFacts
from dsv4_patch.launch.finding import Finding, error
from dsv4_patch.launch.options import SPECULATIVE_CONFIG
from dsv4_patch.launch.rule import LAUNCH_OR_CHECKPOINT, Stage, rule, v4, v4_checkpoint
from dsv4_patch.launch.traits import Trait

NO_DRAFTER = f"remove {SPECULATIVE_CONFIG}"
_PATCH = "drafter-check"
_ASSUMED_BLOCK_SIZE = 128

_early_rule = rule(
    v4_checkpoint,
    enforced_by=_PATCH,
    stage=Stage.ARGUMENTS,
    holds_without_patch=True,
    areas=LAUNCH_OR_CHECKPOINT,
)


def tensors_to_load(facts: LaunchFacts) -> Collection[str]:
    """The names of the checkpoint's tensors. With dummy weights, an index alone does not count."""
    if facts.options.get("--load-format") == "dummy" and facts.checkpoint.shards.errors:
        return ()
    return facts.checkpoint.tensor_names


def cannot_draft(method: str, cause: str, fix: str) -> Finding:
    return error(f"this checkpoint cannot draft with {method}, as {cause}", fix)


def wrong_method(facts: LaunchFacts) -> Finding | None:
    """The error, if the checkpoint or the release does not have the drafter that is asked for."""
    if not (method := facts.own_drafter):
        return None
    drafter = drafter_of(facts.config, tensors_to_load(facts))
    has_dspark = facts.release.has(Trait.DSPARK)
    use_dspark = f'{NO_DRAFTER}, or use "method": "dspark"'
    if not has_dspark:
        use_dspark += " on vllm-ascend 0.26.0rc1 or later"
    if drafter is None:
        return cannot_draft(method, "it has no MTP head and no DSpark stages (mtp.0.*)", NO_DRAFTER)
    if (drafter, method) == ("mtp", "dspark"):
        cause = "its drafter is MTP, and it has no DSpark stages"
        return cannot_draft(method, cause, 'use "method": "mtp"')
    if (drafter, method) == ("dspark", "mtp"):
        return cannot_draft(method, "its drafter is DSpark, and it has no MTP head", use_dspark)
    if method == "dspark" and not has_dspark:
        return cannot_draft(method, "this release has no DSpark", use_dspark)
    return None


@_early_rule
def drafter_method(facts: LaunchFacts) -> Iterator[Finding]:
    if found := wrong_method(facts):
        yield found


@_early_rule
def rotated_drafter(facts: LaunchFacts) -> Iterator[Finding]:
    """QuaRot folds the target's last norm into its head, so a drafter cannot share that head."""
    if not (method := facts.own_drafter) or wrong_method(facts):
        return
    if (missing := missing_copies(tensors_to_load(facts))) and facts.checkpoint.is_rotated:
        yield cannot_draft(
            method,
            "it was rotated by QuaRot, so the target's tensors cannot replace the missing "
            + " and ".join(missing),
            f"use a conversion that has them, or {NO_DRAFTER}",
        )


@rule(v4, enforced_by=_PATCH, holds_without_patch=True)
def mtp_block_size(facts: LaunchFacts) -> Iterator[Finding]:
    if facts.speculative_method != "mtp" or not facts.release.has(Trait.PROPOSER_ASSUMES_BLOCK_128):
        return
    if facts.speculative_tokens > 1 and facts.block_size != _ASSUMED_BLOCK_SIZE:
        yield error(
            f"at block size {facts.block_size}, this release writes each draft token after the "
            "first to the wrong KV cache block",
            f"use --block-size {_ASSUMED_BLOCK_SIZE}, or one draft token",
            absent=True,
        )


@rule(v4_checkpoint, areas=LAUNCH_OR_CHECKPOINT)
def dspark_tokens(facts: LaunchFacts) -> Iterator[Finding]:
    if facts.own_drafter != "dspark" or not facts.release.has(Trait.DSPARK_NEEDS_WHOLE_BLOCK):
        return
    if facts.speculative_tokens < (fewest := facts.config.get("dspark_block_size", 0)):
        cause = f"this vllm's DSpark needs a num_speculative_tokens of {fewest} or more"
        yield error(cause, "raise it")
