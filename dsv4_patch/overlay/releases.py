"""Modules by which a release is recognised, since images report odd version numbers."""

# Among the releases with a V4 model, only vllm-ascend 0.13.0rc3 has this module.
RC3_MARKER = "vllm_ascend.core.kv_state_scheduler"
