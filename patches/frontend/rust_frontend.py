"""Warns that vllm's Rust frontend replaces the Python API server, which these patches change."""

from dsv4_patch.patches._launch_rules import enforce_launch_rules
from dsv4_patch.patches.frontend._declaration import frontend_patch

patch = frontend_patch(
    "rust-frontend",
    symptom="the Rust frontend bypasses the overlay's prompts and parsers, and nothing says so.",
    upstream="none; it is part of the overlay",
    delete_when="never",
    needed_with="vllm.v1.utils:RustFrontendProcessManager",
)
enforce_launch_rules(patch)
