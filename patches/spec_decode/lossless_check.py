"""Refuses a launch whose settings would change what the model samples."""

from dsv4_patch.overlay import Patch
from dsv4_patch.patches._evidence import NO_V4_MODEL
from dsv4_patch.patches._launch_rules import enforce_launch_rules
from dsv4_patch.patches._servers import runs_v4

patch = Patch(
    "lossless-check",
    symptom="an option for speed changes the sampled distribution, and nothing says so.",
    releases={"vllm-ascend": ">=0.13.0rc3"},
    upstream="none",
    delete_when="upstream has no such option",
    affects=runs_v4,
    unsupported_if=(NO_V4_MODEL,),
)
enforce_launch_rules(patch)
