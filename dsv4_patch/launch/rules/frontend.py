"""Rules about the API server."""

from collections.abc import Iterator

from dsv4_patch.launch.facts import LaunchFacts
from dsv4_patch.launch.finding import Finding, warning
from dsv4_patch.launch.rule import rule

_PATCH = "rust-frontend"


@rule(enforced_by=_PATCH, needed_with=None)
def rust_frontend(facts: LaunchFacts) -> Iterator[Finding]:
    """Warns that vllm's Rust frontend bypasses the overlay.

    `auto` counts as unknown in a script. At start-up, vllm has already replaced it by 0 or 1.
    """
    is_on = facts.options.number("VLLM_USE_RUST_FRONTEND", 0)
    if is_on and facts.overlay.named(_PATCH).affects(facts.vllm_config):
        yield warning(
            "the Rust frontend bypasses the overlay's prompts, parsers and request checks, so only "
            "the engine and worker patches apply",
            "to get the rest, set VLLM_USE_RUST_FRONTEND=0",
        )
