"""Refuses a checkpoint that 0.13.0rc3 cannot run, before minutes are spent on loading it."""

from dsv4_patch.patches._launch_rules import enforce_launch_rules
from dsv4_patch.patches.rc3._declaration import rc3_patch

patch = rc3_patch(
    "checkpoint-check",
    symptom="a checkpoint that this release cannot run fails late, or answers wrongly.",
    upstream="0.20.2rc1 reads compress_ratios, and 0.26.0rc1 has DSpark",
)
patch.assumes("vllm_ascend.transformers_utils.configs.deepseek_v4:DeepseekV4Config.__init__")
enforce_launch_rules(patch)
