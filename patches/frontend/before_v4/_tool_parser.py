"""Our reply parser as a subclass of vllm's `ToolParser`, for code that uses vllm's registry.

The chat APIs use `ReplyReader` instead, which knows how a reply ended.
"""

from collections.abc import Sequence

from vllm.tool_parsers.abstract_tool_parser import (
    DeltaMessage,
    ExtractedToolCallInformation,
    ToolParser,
)

from dsv4_patch.apis.chat_reply import ChoiceParser
from dsv4_patch.chat import ReplyContext
from dsv4_patch.chat.conversation import Tool
from dsv4_patch.chat.reply_reader import ReplyOptions
from dsv4_patch.patches._adapters.api_requests import ToolRequest


class V4ToolParser(ToolParser):  # type: ignore[misc]
    _stream: ChoiceParser | None = None

    def extract_tool_calls(self, model_output: str, request: ToolRequest) -> object:
        choice = {"message": {"content": model_output}, "finish_reason": "stop"}
        message = _parser(request).whole(choice)["message"]
        return ExtractedToolCallInformation(tools_called=bool(message["tool_calls"]), **message)

    def extract_tool_calls_streaming(
        self,
        previous_text: str,
        current_text: str,
        delta_text: str,
        previous_token_ids: Sequence[int],
        current_token_ids: Sequence[int],
        delta_token_ids: Sequence[int],
        request: ToolRequest,
    ) -> object:
        self._stream = self._stream or _parser(request)
        finish = "stop" if self.model_tokenizer.eos_token_id in delta_token_ids else None
        choice = {"index": 0, "delta": {"content": delta_text}, "finish_reason": finish}
        deltas = [each["delta"] for each in self._stream.streamed(choice)]
        content = "".join(delta.get("content", "") for delta in deltas)
        calls = [call for delta in deltas for call in delta.get("tool_calls", ())]
        return DeltaMessage(content=content or None, tool_calls=calls) if deltas else None


def _parser(request: ToolRequest) -> ChoiceParser:
    # A tool of the Responses API has no `function` field, and may not be a function at all.
    functions = (getattr(tool, "function", tool) for tool in request.tools or ())
    tools = tuple(
        Tool(each.name, "", each.parameters or {})
        for each in functions
        if hasattr(each, "parameters")
    )
    return ChoiceParser(ReplyOptions(ReplyContext(tools=tools), reasoning_fields=()))
