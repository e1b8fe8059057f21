"""Takes what we read ourselves out of a body before pydantic sees it.

Each release's request types refuse or drop something that agents send: an image in a tool result,
parsed arguments, a thinking block. They are made before the model is known, so widening them would
change other models' servers too.
"""

import asyncio
from collections.abc import Callable, Collection
from functools import wraps
from typing import Any

from dsv4_patch.apis import Json
from dsv4_patch.patches.frontend._body_reader import json_body
from dsv4_patch.patches.frontend._writer import writer_for

_CARRIER = "dsv4_sent"


def before_validation(paths: Collection[str], edit: Callable[[Json, Any], None]) -> Any:
    """Makes the replacement for `validate_json_request`. `edit` takes the body and the request."""

    def replace(stock: Callable[..., Any]) -> Any:
        @wraps(stock)
        async def validate_json_request(raw_request: Any) -> None:
            await stock(raw_request)
            is_ours = writer_for(raw_request.app.state.vllm_config.model_config)
            if is_ours and raw_request.scope["route"].path in paths and await raw_request.body():
                body = await json_body(raw_request)
                if isinstance(body, dict):
                    await asyncio.to_thread(edit, body, raw_request)

        return validate_json_request

    return replace


def keep_body(body: Json, raw_request: Any) -> None:
    raw_request.state.dsv4_sent = dict(body)


def kept_body(raw_request: Any) -> Json | None:
    """None if nothing was set aside, so that the request is stock's to serve."""
    return getattr(raw_request.state, "dsv4_sent", None) if raw_request else None


def no_messages() -> list[Json]:
    return [{"role": "user", "content": ""}]


class _Sent(dict[str, Any]):
    """A type of its own, which no client can send."""


def set_chat_aside(body: Json, _: Any = None) -> None:
    """The fields ride in `chat_template_kwargs`, whose values pydantic leaves as they are."""
    options = body.get("chat_template_kwargs") or {}
    if "messages" in body and isinstance(options, dict):
        ours = [name for name in ("messages", "reasoning_effort", "thinking") if name in body]
        sent = _Sent({name: body.pop(name) for name in ours})
        body.update(messages=no_messages(), chat_template_kwargs={**options, _CARRIER: sent})


def without_what_is_aside(options: Any) -> Any:
    if not isinstance(options, dict):
        return options
    return {name: value for name, value in options.items() if not isinstance(value, _Sent)}


def take_back(request: Any) -> Json:
    options = getattr(request, "chat_template_kwargs", None)
    if isinstance(options, dict) and isinstance(options.get(_CARRIER), _Sent):
        sent: Json = options.pop(_CARRIER)
        return sent
    return {}
