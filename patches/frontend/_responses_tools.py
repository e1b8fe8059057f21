"""Validates a Responses request's tools in small batches, so that the event loop can run between.

pydantic makes about 40 errors for each bad tool, and holds the GIL until it has made them all.
"""

from dsv4_patch.apis import Json
from dsv4_patch.patches._adapters.api_requests import PydanticModel

_TOOLS_PER_BATCH = 64


def refuse_bad_tools(body: Json, request_class: type[PydanticModel]) -> None:
    """Raises FastAPI's validation error for the first batch that has a bad tool."""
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
            trial: Json = {"input": "", **batch} if holder is body else {"input": [holder | batch]}
            try:
                request_class.model_validate(trial)
            except ValidationError as error:
                raise RequestValidationError(
                    [each | {"loc": _in_the_body(start, each["loc"])} for each in error.errors()]
                ) from None


def _in_the_body(start: int, place: tuple[int | str, ...]) -> tuple[int | str, ...]:
    """Converts an error's place in a batch to its place in the whole body."""
    if len(place) > 1 and place[0] == "tools":
        return ("body", "tools", start + int(place[1]), *place[2:])
    return ("body", *place)
