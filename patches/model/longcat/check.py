"""Refuses a LongCat on a release that cannot run it, and names a release that can."""

from dsv4_patch.overlay import Patch
from dsv4_patch.patches._launch_rules import enforce_launch_rules
from dsv4_patch.patches.model.longcat import LONGCAT, runs_longcat

patch = Patch(
    "longcat-check",
    symptom="a LongCat that this release cannot run ends in an unrelated traceback.",
    releases={"vllm-ascend": ">=0.13.0rc3"},
    upstream="none",
    delete_when="vllm-ascend runs this model itself",
    affects=runs_longcat,
    model=LONGCAT,
)
enforce_launch_rules(patch)
