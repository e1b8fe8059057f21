"""Refuses a drafter that the release or the checkpoint cannot run, before any weights load."""

from dsv4_patch.overlay import Patch
from dsv4_patch.patches._evidence import NO_V4_MODEL, RC3_MODEL
from dsv4_patch.patches._launch_rules import enforce_launch_rules
from dsv4_patch.patches._servers import runs_v4

patch = Patch(
    "drafter-check",
    symptom="the wrong speculative method fails only once the target has loaded, or obscurely.",
    releases={"vllm-ascend": ">=0.20.2rc1"},
    upstream="none",
    delete_when="upstream checks the method against the checkpoint",
    affects=runs_v4,
    # On 0.13.0rc3, checkpoint-check reports this together with the checkpoint's other problems.
    not_needed_if=(RC3_MODEL,),
    unsupported_if=(NO_V4_MODEL,),
)
enforce_launch_rules(patch)
