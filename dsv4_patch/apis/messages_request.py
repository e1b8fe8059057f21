"""Converts an Anthropic Messages request to a chat-completions body."""

from collections.abc import Iterator, Mapping
from typing import Any

from dsv4_patch.apis import Json
from dsv4_patch.apis.encoded_reasoning import decode_reasoning
from dsv4_patch.chat.content import newest_message, part_text, referenced_tools, text_parts
from dsv4_patch.chat.fields import Field
from dsv4_patch.chat.request import EFFORTS

REWRITTEN = ("messages", "system", "tools", "tool_choice", "thinking", "output_config")
_NOT_PASSED_ON = (*REWRITTEN, "stop_sequences", "metadata", "n")
_TOOL_CHANGES = ("tool_addition", "tool_removal")
_CHOICES = {"auto": "auto", "any": "required", "none": "none", "tool": None}
_THINKS = {"enabled": True, "adaptive": True, "disabled": False, "between_tools": False}


def as_chat_request(body: Mapping[str, Any]) -> Json:
    """Converts the body. Fields such as `temperature`, and vllm's own, are passed on unchanged."""
    request = Field(body)
    sent = list(request["messages"].items())
    tools, newest = _Tools(request["tools"], sent), newest_message(sent)
    messages = [each for message in sent for each in _messages(message, message is newest, tools)]
    if not messages:
        request["messages"].refuse("must hold at least one message")
    if messages[-1]["role"] == "assistant" and not messages[-1]["tool_calls"]:
        messages[-1]["prefix"] = True
    if request["system"].given:
        messages.insert(0, {"role": "system", "content": text_parts(request["system"], "system")})
    output = request["output_config"]
    rewritten = {
        "messages": messages,
        "stop": request["stop_sequences"].value,
        "tools": tools.declared or None,
        # LiteLLM and older SDKs send the format under its first name.
        "response_format": _response_format(output["format"])
        or _response_format(request["output_format"]),
        "reasoning_effort": output["effort"].one_of(EFFORTS) if output["effort"].given else None,
        **_tool_choice(request["tool_choice"]),
    }
    if request["thinking"].given:
        rewritten["thinking"] = _THINKS[request["thinking"]["type"].one_of(_THINKS)]
    if rewritten.get("tool_choice") in ("auto", "none") and not tools.declared:
        del rewritten["tool_choice"]
    if request["stream"].flag():
        rewritten["stream_options"] = {"include_usage": True, "continuous_usage_stats": True}
    others = {name: value for name, value in body.items() if name not in _NOT_PASSED_ON}
    return {name: value for name, value in (others | rewritten).items() if value is not None}


def omits_thinking(body: Mapping[str, Any]) -> bool:
    """Whether the client wants thinking blocks without text, and the reasoning in the signature."""
    return Field(body)["thinking"]["display"].text() == "omitted"


def _blocks(message: Field) -> list[Field]:
    content = message["content"]
    if not content.given:
        content.refuse("is required")
    if isinstance(content.value, str):
        return [Field({"type": "text", "text": content.text()})]
    return list(content.items())


def _messages(message: Field, is_newest: bool, tools: "_Tools") -> Iterator[Json]:
    role = message["role"].one_of(("user", "assistant", "system"))
    if role == "assistant":
        yield _assistant(_blocks(message))
        return
    for block in _blocks(message):
        kind = block["type"].name()
        if kind == "tool_result" and role == "user":
            yield {
                "role": "tool",
                "tool_call_id": block["tool_use_id"].text(),
                "content": _result(block["content"]),
            }
        elif kind not in _TOOL_CHANGES or role != "system":
            yield {"role": role, "content": part_text(block, role, is_newest)}
        elif kind == "tool_addition":
            yield {"role": role, "content": "", "tools": tools.added_by(block)}


def _assistant(blocks: list[Field]) -> Json:
    texts, reasonings, calls = [], [], []
    for block in blocks:
        kind = block["type"].name()
        if kind == "thinking":
            reasonings.append(
                block["thinking"].text() or decode_reasoning(block["signature"].text())
            )
        elif kind == "tool_use":
            function = {"name": block["name"].name(), "arguments": block["input"].object()}
            calls.append({"id": block["id"].text(), "type": "function", "function": function})
        elif kind != "redacted_thinking":
            texts.append(part_text(block, "assistant"))
    content, reasoning = "".join(texts), "".join(reasonings)
    return {"role": "assistant", "content": content, "reasoning": reasoning, "tool_calls": calls}


def _result(content: Field) -> object:
    """Returns a tool result's content: as text, unless it loads tools."""
    texts = text_parts(content, "tool")
    return content.value if referenced_tools(content) else texts


class _Tools:
    """A request's tools, with the additions and removals that its system messages make."""

    def __init__(self, declared: Field, messages: list[Field]) -> None:
        own = [tool for tool in declared.items() if not _is_hosted_search(tool)]
        # This server cannot search, so it shows the model all that a search could have found.
        may_defer = len(own) == len(declared.value or ())
        known = {
            tool["name"].name(): _tool(tool, may_defer and tool["defer_loading"].flag())
            for tool in own
        }
        self._removed: set[str] = set()
        blocks = (block for message in messages for block in _blocks(message))
        for change in (block for block in blocks if block["type"].value in _TOOL_CHANGES):
            tool = change["tool"]
            if tool["definition"].given:
                tool = tool["definition"]
                known.setdefault(tool["name"].name(), _tool(tool, is_deferred=True))
            is_removal = change["type"].value == "tool_removal"
            (self._removed.add if is_removal else self._removed.discard)(tool["name"].one_of(known))
        self._known = known
        self.declared = [tool for name, tool in known.items() if name not in self._removed]

    def added_by(self, addition: Field) -> list[Json]:
        """Returns the tool that a `tool_addition` block adds, unless a later block removes it."""
        tool = addition["tool"]
        if tool["definition"].given:
            tool = tool["definition"]
            self._known[tool["name"].name()] = _tool(tool, is_deferred=True)
        name = tool["name"].name()
        return [] if name in self._removed else [self._known[name]]


def _is_hosted_search(tool: Field) -> bool:
    return tool["type"].text().startswith("tool_search_tool_")


def _tool(tool: Field, is_deferred: bool) -> Json:
    if not tool["input_schema"].given:
        tool["input_schema"].refuse("is required: this server has no tools of its own")
    function = {
        "name": tool["name"].name(),
        "description": tool["description"].text(),
        "parameters": tool["input_schema"].object(),
    }
    flags = {"strict": tool["strict"].flag(), "defer_loading": is_deferred}
    set_flags = {name: True for name, is_set in flags.items() if is_set}
    return {"type": "function", "function": function | set_flags}


def _tool_choice(choice: Field) -> Json:
    if not choice.given:
        return {}
    mode = _CHOICES[choice["type"].one_of(_CHOICES)]
    return {
        "tool_choice": mode or {"type": "function", "function": {"name": choice["name"].name()}},
        "parallel_tool_calls": not choice["disable_parallel_tool_use"].flag(),
    }


def _response_format(output_format: Field) -> Json | None:
    if not output_format["schema"].given:
        return None
    schema = {"name": "output", "schema": output_format["schema"].object()}
    return {"type": "json_schema", "json_schema": schema}
