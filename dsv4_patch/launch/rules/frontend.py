"""Rules about the API server."""

from collections.abc import Iterator

from dsv4_patch.chat import RequestError
from dsv4_patch.chat.fields import Field
from dsv4_patch.chat.repetition import REPETITION_DETECTION, read_loop_limits
from dsv4_patch.launch.facts import LaunchFacts
from dsv4_patch.launch.finding import Finding, error, warning
from dsv4_patch.launch.rule import rule

_PATCH = "rust-frontend"
_LOOP_PATCH = "repetition-detection"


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


@rule(enforced_by=_LOOP_PATCH, needed_with=None)
def repetition_default(facts: LaunchFacts) -> Iterator[Finding]:
    flag = "--override-generation-config"
    default = facts.options.get(f"{flag}.{REPETITION_DETECTION}")
    if default is None or not facts.overlay.named(_LOOP_PATCH).affects(facts.vllm_config):
        return
    for value in default.values() if isinstance(default, dict) else ():
        facts.options.known(value)
    try:
        read_loop_limits(Field(default, REPETITION_DETECTION))
    except RequestError as problem:
        example = '{"max_pattern_size": 256, "min_count": 30}'
        yield error(f"in {flag}, {problem}", f"give it a value such as {example}")
