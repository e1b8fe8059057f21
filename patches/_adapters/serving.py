"""The objects of vllm's API server: those that serve an endpoint, and the engine client."""

import inspect
import sys
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping, Sequence
from functools import cache
from typing import Any, Protocol, TypeGuard, cast

from dsv4_patch.apis import Json
from dsv4_patch.apis.asgi import App
from dsv4_patch.chat.tokenizer import HfTokenizer
from dsv4_patch.patches._adapters.api_requests import ApiRequest, PydanticModel
from dsv4_patch.patches._adapters.config import ModelConfig, VllmConfig

# One of vllm's async methods, as a wrapper gets it.
AsyncMethod = Callable[..., Awaitable[Any]]


class HttpRequest(Protocol):
    """Starlette's Request, which vllm calls `raw_request`."""

    app: "HttpApp"
    scope: Json
    # A namespace that takes any attribute.
    state: Any

    async def body(self) -> bytes: ...

    async def json(self) -> Any: ...


class Router(Protocol):
    middleware_stack: App


class HttpApp(Protocol):
    router: Router
    # Starlette builds it when the first request comes.
    middleware_stack: App | None
    # A namespace, in which vllm keeps its config and its serving objects.
    state: Any

    def build_middleware_stack(self) -> App: ...


class InputProcessor(Protocol):
    vllm_config: VllmConfig
    tokenizer: HfTokenizer | None

    def _validate_params(self, params: object, *args: Any) -> object: ...


class CompletionOutput(Protocol):
    index: int
    text: str
    token_ids: Sequence[int]
    logprobs: object
    finish_reason: str | None
    stop_reason: int | str | None


class RequestOutput(Protocol):
    outputs: list[CompletionOutput]
    num_cached_tokens: int | None


class EngineClient(Protocol):
    vllm_config: VllmConfig
    input_processor: InputProcessor

    def generate(self, *args: Any, **kwargs: Any) -> AsyncGenerator[RequestOutput, None]: ...


class ModelHandler(Protocol):
    """Any object that works for one model: a serving object, a renderer or a derenderer."""

    model_config: ModelConfig


class Serving(ModelHandler, Protocol):
    """The object that serves one endpoint."""

    def create_error_response(self, message: str, *args: Any) -> object: ...

    async def _check_model(self, request: ApiRequest) -> object: ...


class EngineServing(Serving, Protocol):
    """A serving object whose endpoint generates text."""

    engine_client: EngineClient

    def _get_data_parallel_rank(self, raw_request: HttpRequest | None) -> int | None: ...


class ChatMessage(Protocol):
    tool_calls: list[PydanticModel]


class Choice(PydanticModel, Protocol):
    index: int
    message: ChatMessage


class ChatResponse(PydanticModel, Protocol):
    choices: list[Choice]
    usage: PydanticModel


def choice_like(choice: Choice, fields: Json) -> Choice:
    """Makes a choice of the same class. vllm's class would reject the call of a custom tool."""
    calls = fields["message"]["tool_calls"]
    blank = {"function": {"name": "", "arguments": ""}}
    message = fields["message"] | {
        "tool_calls": [blank | call | {"type": "function"} for call in calls]
    }
    made = choice.model_validate(fields | {"message": message})
    for call, built in zip(calls, made.message.tool_calls, strict=True):
        if call["type"] == "custom":
            vars(built)["type"] = "custom"
            del vars(built)["function"]
    return made


def is_stream(response: object) -> TypeGuard[AsyncGenerator[Any, None]]:
    return hasattr(response, "__aiter__")


def is_chat_response(response: object) -> TypeGuard[ChatResponse]:
    """Whether this is a whole chat completion, and not a stream or an error."""
    return hasattr(response, "choices")


def cache_use(output: RequestOutput) -> dict[str, int]:
    """Returns how many prompt tokens were cached, and from vllm 0.26.0 how many are cached now."""
    counts = {
        "cached_tokens": output.num_cached_tokens,
        "created_cache_tokens": getattr(output, "num_cache_creation_tokens", None),
    }
    return {name: count for name, count in counts.items() if count is not None}


def reports_cache_use(handler: ModelHandler) -> bool:
    """Returns the value of `--enable-prompt-tokens-details`. A derenderer does not have it."""
    return bool(getattr(handler, "enable_prompt_tokens_details", False))


def config_of(app: HttpApp) -> VllmConfig | None:
    """Returns the app's config. vllm also runs apps that have no model, and so have no config."""
    return getattr(app.state, "vllm_config", None)


def state_of(app: HttpApp) -> Mapping[str, object]:
    """Returns all that vllm keeps in `app.state`, by name."""
    return dict(app.state._state)


def renderers_of(app: HttpApp) -> list[Any]:
    """Returns the renderer of each object in `app.state` that has one. vllm 0.13.0 has none."""
    found = (getattr(each, "renderer", None) for each in state_of(app).values())
    return [each for each in found if each is not None]


def tokenizer_of(app: HttpApp) -> HfTokenizer:
    """Returns the tokenizer of a server that has one, even if the server has no engine."""
    holders = renderers_of(app) or [app.state.engine_client.input_processor]
    return cast(HfTokenizer, holders[0].tokenizer)


def has_tokenizer(config: ModelConfig) -> bool:
    return not cast(Any, config).skip_tokenizer_init


def generates(config: ModelConfig) -> bool:
    """Whether the model is served for generation. A server for pooling has no chat APIs."""
    return bool(cast(Any, config).runner_type == "generate")


def parser_flags(app: HttpApp) -> tuple[str | None, str | None]:
    """Returns the values of `--tool-call-parser`, if it is in force, and `--reasoning-parser`."""
    arguments = app.state.args
    tools = arguments.tool_call_parser if arguments.enable_auto_tool_choice else None
    return tools, app.state.vllm_config.structured_outputs_config.reasoning_parser


def engine_of(handler: ModelHandler) -> EngineClient | None:
    """Returns the engine client. A derenderer, and a server that only renders, have none."""
    return getattr(handler, "engine_client", None)


def unified_parser(handler: ModelHandler) -> type | None:
    """Returns the class that holds both parsers, from vllm 0.20.0. Chat calls it `parser_cls`."""
    return getattr(handler, "parser_cls", None) or getattr(handler, "parser", None)


def parser_names(handler: ModelHandler) -> tuple[str, str]:
    """Returns the lower-case class names of the tool parser and the reasoning parser, or "".

    Before vllm 0.20.0 they are the handler's `tool_parser` and `reasoning_parser`, or
    `reasoning_parser_cls`.
    """
    unified = unified_parser(handler)
    tools, reasoning = (
        getattr(unified, f"{kind}_cls", None)
        if unified
        else getattr(handler, f"{kind}_cls", getattr(handler, kind, None))
        for kind in ("tool_parser", "reasoning_parser")
    )
    return getattr(tools, "__name__", "").lower(), getattr(reasoning, "__name__", "").lower()


def remove_parsers(serving: Serving) -> None:
    """Takes the parsers off a copy of a serving object, so that vllm returns the raw text.

    `tool_parser`, which exists until vllm 0.24.0, stays: without it, vllm rejects tools.
    """
    for name in ("parser", "parser_cls", "reasoning_parser", "reasoning_parser_cls"):
        if hasattr(serving, name):
            setattr(serving, name, None)


def parser_argument(arguments: Json) -> type | None:
    """Finds the parser class among the keyword arguments of vllm's `preprocess_chat`."""
    return arguments.get("parser") or arguments.get("tool_parser")


def without_parser_arguments(arguments: Json) -> Json:
    """Clears `parser`, or `tool_parser` and `reasoning_parser`, which older releases pass."""
    parsers = ("parser", "tool_parser", "reasoning_parser")
    return {name: None if name in parsers else value for name, value in arguments.items()}


def default_template_kwargs(handler: ModelHandler) -> Mapping[str, Any]:
    """Returns the value of `--default-chat-template-kwargs`, which vllm 0.13.0 does not have."""
    return getattr(_template_settings(handler), "default_chat_template_kwargs", None) or {}


def reasoning_effort_map(handler: ModelHandler) -> Mapping[str, str]:
    """Returns the value of `--reasoning-effort-map`, which came in vllm 0.33.0."""
    return getattr(_template_settings(handler), "reasoning_effort_map", None) or {}


def _template_settings(handler: ModelHandler) -> object:
    """Finds the object that holds the server's settings for chat templates.

    That is the renderer, or its `chat_template_config` from vllm 0.36.0. A serving object has its
    renderer as `online_renderer` from vllm 0.25.0, and as `openai_serving_render` before.
    """
    renderer = getattr(handler, "openai_serving_render", handler)
    renderer = getattr(handler, "online_renderer", renderer)
    return getattr(renderer, "chat_template_config", renderer)


def max_counted_tokens(serving: Serving) -> int | None:
    """Returns the longest prompt that `count_tokens` takes. The limit came in vllm 0.35.0."""
    return getattr(serving, "max_tokenize_tokens", None)


def reasoning_arguments(engine: EngineClient, has_ended: bool, template_kwargs: Json) -> Json:
    """Returns the arguments of `generate` that tell a grammar whether to wait for the reasoning.

    vllm 0.13.0 takes neither, and `reasoning_parser_kwargs` came in 0.20.1.
    """
    arguments = {
        "reasoning_ended": has_ended,
        "reasoning_parser_kwargs": {"chat_template_kwargs": template_kwargs},
    }
    taken = _parameters(type(engine).generate)
    return {name: value for name, value in arguments.items() if name in taken}


@cache
def _parameters(function: Callable[..., object]) -> frozenset[str]:
    return frozenset(inspect.signature(function).parameters)


def has_recompute_scheduler(engine: EngineClient) -> bool:
    """Whether the engine is a decode node that may hand a request back to its proxy."""
    return "Recompute" in str(engine.vllm_config.scheduler_config.scheduler_cls)


def proxy_resumes_from_ids() -> bool:
    """Whether the release's prefill/decode proxy resumes a recomputed reply from its token ids.

    The proxy of vllm-ascend 0.26.0rc1 does. The others start the reply again.
    """
    return "vllm_ascend.patch.recompute_proxy" in sys.modules
