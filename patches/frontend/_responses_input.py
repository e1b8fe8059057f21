"""The chat messages of a Responses request, stored turns included."""

import sys
from collections.abc import Iterator
from typing import Any

from dsv4_patch.apis import Json
from dsv4_patch.apis.responses_request import input_items, is_unfinished, join_turns, read_item
from dsv4_patch.chat.fields import Field

_TOOLS_PER_BATCH = 64


def stock_helpers() -> Any:
    moved = sys.modules.get("vllm.entrypoints.openai.responses.utils")
    return moved or sys.modules["vllm.entrypoints.responses_utils"]


def refuse_bad_tools(body: Json, request_class: Any) -> None:
    """Tries many tools a few at a time, as pydantic holds the GIL for 40 errors a bad tool."""
    from fastapi.exceptions import RequestValidationError
    from pydantic import ValidationError

    items = body["input"] if isinstance(body.get("input"), list) else []
    holders = [each for each in (body, *items) if isinstance(each.get("tools"), list)]
    if sum(len(each["tools"]) for each in holders) + len(items) <= _TOOLS_PER_BATCH:
        return
    for holder in (body, *items):
        tools = holder["tools"] if isinstance(holder.get("tools"), list) else []
        for start in range(0, len(tools) or 1, _TOOLS_PER_BATCH):
            batch = {"tools": tools[start : start + _TOOLS_PER_BATCH]}
            trial = {"input": "", **batch} if holder is body else {"input": [holder | batch]}
            try:
                request_class.model_validate(trial)
            except ValidationError as error:
                raise RequestValidationError(
                    [each | {"loc": _counted_from(start, each["loc"])} for each in error.errors()]
                ) from None


def _counted_from(start: int, place: tuple[Any, ...]) -> tuple[Any, ...]:
    is_in_a_tool = len(place) > 1 and place[0] == "tools"
    return ("body", "tools", start + place[1], *place[2:]) if is_in_a_tool else ("body", *place)


def read_input(serving: Any, request: Any, sent: Json) -> Json:
    """`history` is what a later request inherits, which the instructions are not."""
    previous = serving.response_store.get(request.previous_response_id)
    stored = serving.msg_store.get(previous.id, []) if previous else []
    said = [Field(item.model_dump()) for item in previous.output] if previous else []
    new = input_items(Field(sent)["input"])
    read = (message for item in (*said, *new) for message in _messages(request, item))
    history = join_turns([*stored, *read])
    if not history:
        Field(sent)["input"].refuse("must hold at least one item")
    instructions = [{"role": "system", "content": request.instructions}]
    return {
        "messages": [*instructions, *history] if request.instructions else history,
        "history": history,
        "continue_final_message": bool(new) and is_unfinished(new[-1]),
    }


def _messages(request: Any, item: Field) -> Iterator[Json]:
    message = read_item(item)
    if message:
        yield message
        return
    convert = stock_helpers().construct_input_messages
    try:
        typed = type(request).model_validate({"input": [item.value]}).input
        converted = convert(request_input=typed)
    except Exception:
        converted = [None]
    if not all(isinstance(each, dict) and "role" in each for each in converted):
        item["type"].refuse(f"this vllm release cannot read a {item['type'].text()!r} item")
    yield from converted
