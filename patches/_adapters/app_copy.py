"""Sends requests through vllm's API server before it listens, and leaves no trace of them.

The requests take the real routes, but no middleware, so they need no API key and are not counted.
They are served by copies of the serving objects, which log nothing and have a stand-in engine.
"""

import asyncio
import copy
import json
from collections.abc import AsyncGenerator, Sequence
from concurrent.futures import ThreadPoolExecutor
from http import HTTPStatus
from typing import Any, NamedTuple

from dsv4_patch.apis import Json
from dsv4_patch.chat.tokenizer import HfTokenizer
from dsv4_patch.overlay.instances import swapped
from dsv4_patch.patches._adapters.serving import HttpApp, state_of

# Room for a short turn, whatever --max-model-len is.
_MAX_MODEL_LEN = 1 << 14
_TIMEOUT_SECONDS = 60
_TOKENS_PER_STEP = 8
# Objects from these packages hold the state of the serving code. Some of it, such as a tokenizer's
# queue, is made on first use, and is then bound to that event loop.
_COPIED_PACKAGES = ("vllm.entrypoints.", "vllm.renderers.")
_ATTRIBUTES_OF_A_COPY: Json = {
    "request_logger": None,
    "enable_log_outputs": False,
    "default_chat_template_kwargs": {},
    "max_model_len": _MAX_MODEL_LEN,
}


class HttpReply(NamedTuple):
    status: int
    text: str
    # What the server has put into `raw_request.state`.
    state: Json


class RecitingEngine:
    """Stands in for the engine client. It keeps each prompt, and answers with the given ids."""

    def __init__(self, engine: object, tokenizer: HfTokenizer, reply: Sequence[int]) -> None:
        self.prompts: list[list[int]] = []
        self._engine = engine
        self._tokenizer = tokenizer
        self._reply = [*reply, tokenizer.eos_token_id]

    def __getattr__(self, name: str) -> Any:
        return getattr(self._engine, name)

    def check_admission(self, *args: Any, **kwargs: Any) -> None:
        """Admits every request. Other API servers may have filled the real queue already."""

    async def generate(
        self, prompt: Any, sampling_params: Any, request_id: str, *args: Any, **kwargs: Any
    ) -> AsyncGenerator[object, None]:
        from vllm.outputs import CompletionOutput, RequestOutput

        # vllm 0.13.0 passes an EngineCoreRequest for a chat completion.
        is_dict = isinstance(prompt, dict)
        prompt_ids = list(prompt["prompt_token_ids"] if is_dict else prompt.prompt_token_ids)
        self.prompts.append(prompt_ids)
        length, sent = len(self._reply), ""
        step = _TOKENS_PER_STEP if sampling_params.output_kind.name == "DELTA" else length
        for start in range(0, length, step):
            is_last = start + step >= length
            text = self._text(start + step, sampling_params.skip_special_tokens)
            choice = CompletionOutput(
                index=0,
                text=text.removeprefix(sent),
                token_ids=self._reply[start : start + step],
                cumulative_logprob=None,
                logprobs=None,
                finish_reason="stop" if is_last else None,
            )
            sent = text
            yield RequestOutput(
                request_id=request_id,
                prompt=None,
                prompt_token_ids=prompt_ids,
                prompt_logprobs=None,
                outputs=[choice],
                finished=is_last,
                num_cached_tokens=0,
            )

    def _text(self, tokens: int, skips_special: bool) -> str:
        """Like vllm's detokenizer, leaves out the EOS and a character that is not complete."""
        ids = self._reply[:-1][:tokens]
        return self._tokenizer.decode(ids, skip_special_tokens=skips_special).rstrip("\ufffd")


def post(app: HttpApp, engine: RecitingEngine | None, path: str, body: Json) -> HttpReply:
    """Serves one request on a copy of the app. The caller's event loop is blocked meanwhile."""
    request = _request(_copy_of(app, engine), path, body)
    config = app.state.vllm_config.model_config
    with swapped(config, "max_model_len", _MAX_MODEL_LEN), ThreadPoolExecutor(1) as thread:
        return thread.submit(asyncio.run, asyncio.wait_for(request, _TIMEOUT_SECONDS)).result()


def _copy_of(app: HttpApp, engine: RecitingEngine | None) -> Any:
    from fastapi import FastAPI

    copies: dict[int, object] = {id(app.state.engine_client): engine}

    def copied(value: object) -> object:
        # vllm 0.13.0 keeps its tokenizer's queue in a dict.
        if type(value) is dict:
            return dict(value)
        if id(value) not in copies and _holds_serving_state(value):
            copies[id(value)] = duplicate = copy.copy(value)
            for name, held in vars(value).items():
                vars(duplicate)[name] = _ATTRIBUTES_OF_A_COPY.get(name, copied(held))
        return copies.get(id(value), value)

    bare = FastAPI(openapi_url=None)
    bare.router = app.router
    for name, value in state_of(app).items():
        setattr(bare.state, name, copied(value))
    return bare


def _holds_serving_state(value: object) -> bool:
    modules = (each.__module__ for each in type(value).__mro__)
    return any(each.startswith(_COPIED_PACKAGES) for each in modules) and hasattr(value, "__dict__")


async def _request(app: Any, path: str, body: Json) -> HttpReply:
    incoming: asyncio.Queue[Json] = asyncio.Queue()
    incoming.put_nowait({"type": "http.request", "body": json.dumps(body).encode()})
    outgoing: list[Json] = []

    async def send(message: Json) -> None:
        outgoing.append(message)

    state: Json = {}
    scope = {
        "state": state,
        "type": "http",
        "method": "POST",
        "path": path,
        "query_string": b"",
        "headers": [(b"content-type", b"application/json")],
    }
    try:
        await app(scope, incoming.get, send)
    except Exception as error:
        return HttpReply(HTTPStatus.INTERNAL_SERVER_ERROR, repr(error), state)
    start, *chunks = outgoing
    text = b"".join(each.get("body", b"") for each in chunks).decode()
    return HttpReply(start["status"], text, state)
