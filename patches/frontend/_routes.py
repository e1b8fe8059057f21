"""Adds an endpoint that vllm lacks. vllm's middleware, such as its API key check, covers it."""

from collections.abc import Awaitable, Callable
from importlib import import_module
from typing import Any, cast

from dsv4_patch.overlay.process import current_overlay
from dsv4_patch.overlay.seams import Seam, Symbol
from dsv4_patch.patches._adapters.serving import HttpApp, HttpRequest
from dsv4_patch.patches.frontend._declaration import BEFORE_VALIDATION
from dsv4_patch.patches.frontend._writer import writer_for

# Returns the body of the reply as a dict, or vllm's object for an error.
Handler = Callable[[Any, HttpRequest], Awaitable[Any]]


def add_route(app: HttpApp, path: str, request_class: type, handle: Handler) -> None:
    """Adds it only if we write this server's prompts."""
    if writer_for(app.state.vllm_config.model_config) is None:
        return
    from fastapi import Depends, FastAPI, Request
    from fastapi.responses import JSONResponse

    async def endpoint(request: request_class, raw_request: Request) -> JSONResponse:  # type: ignore[valid-type]
        reply = await handle(request, cast(HttpRequest, raw_request))
        if isinstance(reply, dict):
            return JSONResponse(reply)
        return JSONResponse(reply.model_dump(), reply.error.code)

    place = cast(Symbol, current_overlay().upstream.find(Seam.parse(BEFORE_VALIDATION)))
    read_body = Depends(import_module(place.module).validate_json_request)
    cast(FastAPI, app).post(path, dependencies=[read_body])(endpoint)
