"""The rule that the build has a V4 model that the patches know."""

from collections.abc import Iterator

from dsv4_patch.launch.facts import LaunchFacts
from dsv4_patch.launch.finding import Finding, error
from dsv4_patch.launch.rule import Stage, rule
from dsv4_patch.launch.traits import Trait
from dsv4_patch.overlay.declaration import ENGINE_GROUP


@rule(
    lambda facts: facts.is_v4 is not False,
    enforced_by="model-check",
    stage=Stage.ARGUMENTS,
    areas=("install",),
)
def v4_model(facts: LaunchFacts) -> Iterator[Finding]:
    if not facts.release.has(Trait.V4_MODEL):
        skipping = facts.overlay.settings.also_skipping([ENGINE_GROUP])
        yield error(
            f"this vllm-ascend has no DeepSeek-V4 model in {Trait.V4_MODEL.value}, so the model's "
            "patches cannot apply",
            "use 0.13.0rc3, or 0.20.2rc1 or later; or, if this build keeps its model elsewhere, "
            f"upgrade dsv4-patch, or set {skipping} to patch only the front end",
        )
