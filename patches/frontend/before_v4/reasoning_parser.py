"""Adds `--reasoning-parser deepseek_v4`."""

from dsv4_patch.patches.frontend.before_v4._declaration import registry_patch, vllm_registers_v4

_MODULE = "vllm.reasoning.abs_reasoning_parsers"
_MANAGER = f"{_MODULE}:ReasoningParserManager"

patch = registry_patch(
    "reasoning-parser",
    symptom="--reasoning-parser deepseek_v4 is rejected as invalid.",
    upstream="https://github.com/vllm-project/vllm-ascend/issues/8875",
    table=f"{_MANAGER}.lazy_parsers",
    entry="_reasoning_parser:V4ReasoningParser",
    not_needed_if=(vllm_registers_v4("vllm.reasoning"),),
)
patch.relies_on(_MANAGER, "module_path, class_name = cls.lazy_parsers[name]")
patch.uses(f"{_MODULE}:ReasoningParser.is_reasoning_end", "input_ids")
patch.uses(f"{_MODULE}:ReasoningParser.extract_reasoning", "model_output", "request")
patch.uses(f"{_MODULE}:ReasoningParser.extract_reasoning_streaming", "previous_text", "delta_text")
