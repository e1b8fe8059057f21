"""Warns that vllm's Rust frontend replaces the Python API server, which these patches change."""

from dsv4_patch.overlay.evidence import Evidence, NeverMentions
from dsv4_patch.patches._launch_rules import enforce_launch_rules
from dsv4_patch.patches.frontend._declaration import frontend_patch

_NO_RUST = Evidence("this vllm has no Rust frontend", NeverMentions("vllm.envs", "_RUST"))

patch = frontend_patch(
    "rust-frontend",
    symptom="the Rust frontend bypasses the overlay's prompts and parsers, and nothing says so.",
    upstream="none; it is part of the overlay",
    delete_when="never",
    not_needed_if=(_NO_RUST,),
)
patch.relies_on("vllm.envs", "os.getenv('VLLM_USE_RUST_FRONTEND', '0')")
enforce_launch_rules(patch)
