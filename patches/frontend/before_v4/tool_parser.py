"""Adds `--tool-call-parser deepseek_v4`."""

from dsv4_patch.patches.frontend.before_v4._declaration import registry_patch, vllm_registers_v4

_MODULE = "vllm.tool_parsers.abstract_tool_parser"

patch = registry_patch(
    "tool-parser",
    symptom="--tool-call-parser deepseek_v4 is rejected as invalid.",
    upstream="https://github.com/vllm-project/vllm-ascend/issues/8997",
    table=f"{_MODULE}:ToolParserManager.lazy_parsers",
    entry="_tool_parser:V4ToolParser",
    not_needed_if=(vllm_registers_v4("vllm.tool_parsers"),),
)
patch.relies_on(f"{_MODULE}:ToolParserManager", "module_path, class_name = cls.lazy_parsers[name]")
patch.uses(f"{_MODULE}:ToolParser.extract_tool_calls", "model_output", "request")
patch.uses(f"{_MODULE}:ToolParser.extract_tool_calls_streaming", "delta_text", "request")
