"""Has stock produce raw text, and parses the response that it makes of it."""

import copy
import json
from collections import defaultdict
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from dataclasses import replace
from typing import Any, NamedTuple

from dsv4_patch.chat import ReplyContext
from dsv4_patch.chat.openai_wire import ChoiceParser, ReplyOptions
from dsv4_patch.patches.frontend._declaration import PACKAGE

_REASONING_FIELDS = ("reasoning", "reasoning_content")
_DATA = "data: "
_compact_json = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode


class OurTurn(NamedTuple):
    """Travels as the `conversation`, which stock hands from the prompt to the reply unread."""

    history: list[Any]
    context: ReplyContext


def is_ours(parser_class: type | None) -> bool:
    return parser_class is not None and parser_class.__module__.startswith(PACKAGE)


async def whole_reply(stock: Callable[..., Any], *arguments: Any) -> Any:
    arguments, options = _take_over(*arguments)
    response = await stock(*arguments)
    if options and hasattr(response, "choices"):
        response.choices = [
            choice.model_validate(ChoiceParser(options).whole(choice.model_dump()))
            for choice in response.choices
        ]
    return response


def streamed_reply(stock: Callable[..., Any], *arguments: Any) -> Any:
    arguments, options = _take_over(*arguments)
    lines = stock(*arguments)
    return _parsed(lines, options) if options else lines


async def _parsed(
    lines: AsyncGenerator[str, None], options: ReplyOptions
) -> AsyncGenerator[str, None]:
    parsers: dict[int, ChoiceParser] = defaultdict(lambda: ChoiceParser(options))
    async with aclosing(lines):
        async for line in lines:
            chunk = json.loads(line[len(_DATA) :]) if line.startswith(_DATA + "{") else {}
            if not chunk.get("choices"):
                yield line
                continue
            (raw,) = chunk["choices"]
            for choice in parsers[raw["index"]].streamed(raw):
                if choice == raw:
                    yield line
                else:
                    yield f"{_DATA}{_compact_json({**chunk, 'choices': [choice]})}\n\n"


def _take_over(
    serving: Any, request: Any, results: Any, id_: str, model: str, turn: Any, *rest: Any
) -> tuple[tuple[Any, ...], ReplyOptions | None]:
    """The arguments for stock's generator, and how to parse its output if that is ours to do."""
    if not isinstance(turn, OurTurn):
        return (serving, request, results, id_, model, turn, *rest), None
    context, splits_reasoning = turn.context, is_ours(serving.reasoning_parser)
    if serving.reasoning_parser and not splits_reasoning and context.thinking:
        # The operator's own reasoning parser runs first, and we read the content that it leaves.
        context = replace(context, thinking=False)
    else:
        serving = copy.copy(serving)
        serving.reasoning_parser = None
    last = turn.history[-1]
    echoes = request.echo and last["role"] == "assistant" and isinstance(last["content"], str)
    options = ReplyOptions(
        context,
        reasoning_fields=_REASONING_FIELDS if splits_reasoning else (),
        include_reasoning=request.include_reasoning,
        parallel_calls=request.parallel_tool_calls is not False,
        echo=last["content"] if echoes else "",
    )
    request = request.model_copy(update={"tool_choice": "none", "echo": False})
    return (serving, request, results, id_, model, turn.history, *rest), options
