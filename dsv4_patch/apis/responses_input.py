"""Converts the input items of a Responses request to chat messages."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any

from dsv4_patch.apis import Json
from dsv4_patch.apis.encoded_reasoning import decode_reasoning
from dsv4_patch.apis.responses_built_ins import patch_result, shell_result
from dsv4_patch.apis.responses_tools import CALL_TYPES, HOSTED, Toolset
from dsv4_patch.chat.content import newest_message, part_text, past_reasoning, text_parts
from dsv4_patch.chat.fields import Field
from dsv4_patch.chat.request import EFFORTS

STORE_VARIABLE = "VLLM_ENABLE_RESPONSES_API_STORE"

# Returns the stored output item that has an id.
FindItem = Callable[[str], Json | None]

_ROLES = ("system", "developer", "user", "assistant")
_COMPACTED = "[A summary of the earlier turns was here. Another provider encrypted it.]"
_ENCRYPTED = "[Text that another provider encrypted]"
_OPENAI_CIPHERTEXT = re.compile(r"gAAAAA[\w=-]{64,}")


def input_items(sent: Field, find_item: FindItem | None) -> list[Field]:
    """Returns the items of `input`, with the stored item in place of each reference to one."""
    if isinstance(sent.value, str):
        return [Field({"role": "user", "content": sent.text()})]
    seen: set[str] = set()
    items = sent.items()
    return [_referred(each, find_item, seen) if _is_reference(each) else each for each in items]


def _is_reference(item: Field) -> bool:
    has_only_an_id = item["id"].given and not (item["type"].given or item["role"].given)
    return has_only_an_id or item["type"].value == "item_reference"


def _referred(reference: Field, find_item: FindItem | None, seen: set[str]) -> Field:
    way_out = "Set `store: false` in the client, so that it sends whole items"
    item_id = reference["id"].name()
    if find_item is None:
        reference["type"].refuse(
            f"an item_reference needs stored responses, and this server stores none. {way_out}, "
            f"or start the server with {STORE_VARIABLE}=1"
        )
    if item_id in seen:
        # Otherwise a small body could stand for a prompt of any size.
        reference["id"].refuse("is in the input twice")
    seen.add(item_id)
    return Field(
        find_item(item_id)
        or reference["id"].refuse(
            f"this item_reference names no stored item. With {STORE_VARIABLE}=1, each API server "
            f"keeps its own responses until it stops. {way_out}"
        )
    )


class InputReader:
    """Reads the items of one conversation, and notes the settings that they change."""

    def __init__(self, toolset: Toolset) -> None:
        self._toolset = toolset
        # The latest effort that a `configuration_update` item has set.
        self.effort: str | None = None
        # The types of the items that the model does not get.
        self.left_out: set[str] = set()

    def messages(self, items: Sequence[Field]) -> list[Json]:
        newest = newest_message(list(items))
        return join_turns(filter(None, (self._message(each, each is newest) for each in items)))

    def _message(self, item: Field, is_newest: bool) -> Json | None:
        kind = item["type"].text() or "message"
        if kind == "message":
            role = item["role"].one_of(_ROLES)
            texts = text_parts(item["content"], role, is_newest)
            if role == "assistant":
                return {"role": role, "content": "".join(texts), "reasoning": past_reasoning(item)}
            return {"role": role, "content": texts}
        if kind == "reasoning":
            return {"role": "assistant", "reasoning": _reasoning(item)}
        if kind in CALL_TYPES:
            function = self._toolset.past_call(item)
            call = {"id": _call_id(item), "type": "function", "function": function}
            return {"role": "assistant", "tool_calls": [call]}
        if kind.removesuffix("_output") in CALL_TYPES:
            return {"role": "tool", "tool_call_id": _call_id(item), "content": _result(item)}
        if kind in ("tool_search_output", "additional_tools"):
            return self._adding_tools(item)
        return self._note(item, is_newest)

    def _adding_tools(self, item: Field) -> Json | None:
        tools = self._toolset.add(item["tools"])
        if item["type"].value == "additional_tools":
            return {"role": "system", "content": "", "tools": tools} if tools else None
        # The prompt lists the schemas after the result.
        found = [tool["function"]["name"] for tool in tools] or "No tool was found."
        return {"role": "tool", "tool_call_id": _call_id(item), "content": found, "tools": tools}

    def _note(self, item: Field, is_newest: bool) -> Json | None:
        """Reads an item that is neither a turn nor a part of a call."""
        kind = item["type"].text()
        if kind == "agent_message":
            sides = (f" {word} {item[key].text()}" for word, key in _SIDES if item[key].text())
            parts = _parts(item["content"], "user", is_newest)
            return {"role": "user", "content": "\n".join((f"Message{''.join(sides)}:", *parts))}
        if kind in ("compaction", "compaction_summary", "context_compaction"):
            return (
                {"role": "user", "content": _COMPACTED}
                if item["encrypted_content"].text()
                else None
            )
        if kind == "current_time_reminder":
            return {"role": "system", "content": f"The time is {item['current_time'].name()}."}
        if kind == "configuration_update":
            self._update(item)
        elif kind.startswith((*HOSTED, "reasoning_deadline")):
            self.left_out.add(kind)
        elif kind == "compaction_trigger":
            item["type"].refuse(
                "this server cannot compact a conversation; the client must do that"
            )
        else:
            item["type"].refuse(f"{kind!r} is not a kind of item that this server knows")
        return None

    def _update(self, item: Field) -> None:
        for setting, way_out in (("text", "`text`"), ("tools", "`tools`, or additional_tools")):
            if item[setting].object():
                item[setting].refuse(f"cannot be changed by an item; use the request's {way_out}")
        if (effort := item["reasoning"]["effort"]).given:
            self.effort = effort.one_of(EFFORTS)


_SIDES = (("from", "author"), ("to", "recipient"))


def _reasoning(item: Field) -> str:
    """Reads one of the three fields that can hold the reasoning, since they hold the same text."""
    return (
        "".join(part["text"].text() for part in item["content"].items())
        or decode_reasoning(item["encrypted_content"].text())
        or "".join(part["text"].text() for part in item["summary"].items())
    )


def _call_id(item: Field) -> str:
    # The output of a local shell has its call's id in `id`.
    return item["call_id"].text() or item["id"].text()


def _result(item: Field) -> list[str]:
    if item["type"].value == "shell_call_output" and not isinstance(item["output"].value, str):
        return shell_result(item)
    if item["type"].value == "apply_patch_call_output":
        return patch_result(item)
    return _parts(item["output"], "tool", is_newest=False)


def _parts(content: Field, role: str, is_newest: bool) -> list[str]:
    """Like `text_parts`. Codex's agents also talk in `encrypted_content`, which is plain text."""
    if not isinstance(content.value, list):
        return text_parts(content, role)
    texts = []
    for part in content.items():
        if isinstance(part.value, Mapping) and part["type"].value == "encrypted_content":
            text = part["encrypted_content"].text()
            texts.append(_ENCRYPTED if _OPENAI_CIPHERTEXT.fullmatch(text) else text)
        else:
            texts.append(part_text(part, role, is_newest))
    return texts


def is_unfinished(last: Field) -> bool:
    """Whether the model is to continue this item."""
    is_assistant = last["type"].value == "reasoning" or last["role"].value == "assistant"
    return is_assistant and last["status"].value in ("in_progress", "incomplete")


def join_turns(messages: Iterable[Mapping[str, Any]]) -> list[Json]:
    """Joins the reasoning, text and calls of each assistant turn into one message."""
    joined: list[Json] = []
    for is_assistant, run in groupby(messages, key=lambda each: each["role"] == "assistant"):
        alike = list(run)
        joined += map(_joined, _assistant_turns(alike)) if is_assistant else map(dict, alike)
    return joined


def _assistant_turns(run: Iterable[Mapping[str, Any]]) -> Iterator[list[Mapping[str, Any]]]:
    """Splits assistant messages into turns. Reasoning after text or a call starts a new one."""
    turn: list[Mapping[str, Any]] = []
    has_answered = False
    for message in run:
        if has_answered and message.get("reasoning"):
            yield turn
            turn, has_answered = [], False
        turn.append(message)
        has_answered |= bool(message.get("content") or message.get("tool_calls"))
    yield turn


def _joined(turn: list[Mapping[str, Any]]) -> Json:
    return {
        "role": "assistant",
        "reasoning": "".join(each.get("reasoning") or "" for each in turn),
        "content": "".join(each.get("content") or "" for each in turn),
        "tool_calls": [call for each in turn for call in each.get("tool_calls") or ()],
    }
