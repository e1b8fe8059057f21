"""Adds `--tool-call-parser deepseek_v4`."""

from dsv4_patch.patches._servers import V4_FLAG_VALUE
from dsv4_patch.patches.frontend.rc3._declaration import PACKAGE, vllm_0_13_patch

patch = vllm_0_13_patch(
    "tool-parser",
    symptom="--tool-call-parser deepseek_v4 is rejected as invalid.",
    upstream="https://github.com/vllm-project/vllm-ascend/issues/8997",
)

_MODULE = "vllm.tool_parsers.abstract_tool_parser"
patch.uses(f"{_MODULE}:ToolParserManager.register_lazy_module", "module_path", "class_name")
patch.uses(f"{_MODULE}:ToolParser.extract_tool_calls", "model_output", "request")
patch.uses(f"{_MODULE}:ToolParser.extract_tool_calls_streaming", "delta_text", "request")
patch.registers(
    f"{_MODULE}:ToolParserManager.lazy_parsers",
    V4_FLAG_VALUE,
    (f"{PACKAGE}._tool_parser", "V4ToolParser"),
)
