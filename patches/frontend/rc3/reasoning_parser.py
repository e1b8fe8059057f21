"""Adds `--reasoning-parser deepseek_v4`."""

from dsv4_patch.patches._servers import V4_FLAG_VALUE
from dsv4_patch.patches.frontend.rc3._declaration import PACKAGE, vllm_0_13_patch

patch = vllm_0_13_patch(
    "reasoning-parser",
    symptom="--reasoning-parser deepseek_v4 is rejected as invalid.",
    upstream="https://github.com/vllm-project/vllm-ascend/issues/8875",
)

_MODULE = "vllm.reasoning.abs_reasoning_parsers"
patch.uses(f"{_MODULE}:ReasoningParserManager.register_lazy_module", "module_path", "class_name")
patch.uses(f"{_MODULE}:ReasoningParser.is_reasoning_end", "input_ids")
patch.uses(f"{_MODULE}:ReasoningParser.extract_reasoning", "model_output", "request")
patch.uses(f"{_MODULE}:ReasoningParser.extract_reasoning_streaming", "previous_text", "delta_text")
patch.registers(
    f"{_MODULE}:ReasoningParserManager.lazy_parsers",
    V4_FLAG_VALUE,
    (f"{PACKAGE}._reasoning_parser", "V4ReasoningParser"),
)
