"""How the API server of vllm 0.13.0 differs from later ones. It has no renderer, for example."""

import copy
from collections.abc import Sequence
from typing import Any, Protocol, cast

from dsv4_patch.apis import Json
from dsv4_patch.chat.tokenizer import HfTokenizer
from dsv4_patch.patches._adapters.api_requests import ToolRequest, cache_salt
from dsv4_patch.patches._adapters.front_end import (
    OLDER_FRONT_ENDS,
    FrontEnd,
    Preprocessed,
    WrittenPrompt,
)
from dsv4_patch.patches._adapters.sampling_params import SamplingParams
from dsv4_patch.patches._adapters.serving import AsyncMethod, EngineClient, ModelHandler
from dsv4_patch.patches.frontend import chat_completions
from dsv4_patch.patches.frontend.rc3._declaration import SERVING_MODULE


class _OpenAIServing(Protocol):
    async def _normalize_prompt_tokens_to_input(
        self, request: ToolRequest, prompt_ids: list[int], tokenizer: None
    ) -> Json: ...


class Vllm013FrontEnd(FrontEnd):
    hides_reasoning_tokens = False
    checks_sampling_late = False

    @property
    def client_error(self) -> type[Exception]:
        return ValueError

    def tokenizer(self, handler: ModelHandler, arguments: Sequence[Any]) -> HfTokenizer:
        return cast(HfTokenizer, arguments[0])

    async def finish_prompt(
        self,
        stock: AsyncMethod,
        handler: ModelHandler,
        request: ToolRequest,
        prompt: WrittenPrompt,
        tokenizer: HfTokenizer,
        options: Json,
    ) -> Preprocessed:
        """Makes the engine's prompt without vllm's method, which would apply a chat template."""
        if options.get("tool_parser") and request.tool_choice != "none":
            options["tool_parser"](tokenizer).adjust_request(request=request)
        to_input = cast(_OpenAIServing, handler)._normalize_prompt_tokens_to_input
        engine_prompt = await to_input(request, prompt.ids, tokenizer=None)
        engine_prompt["prompt"] = prompt.text
        if (salt := cache_salt(request)) is not None:
            engine_prompt["cache_salt"] = salt
        return list(prompt), [engine_prompt]

    def update_grammar(self, engine: EngineClient, prompt: Any, params: SamplingParams) -> None:
        """Here the prompt is a finished request for the engine, with its own copy of `params`."""
        engine.input_processor._validate_params(params)
        prompt.sampling_params.structured_outputs = params.structured_outputs

    def check_sampling(self, engine: EngineClient, params: SamplingParams) -> None:
        """Runs vllm's check on a copy. `_request_errors.py` names a bad grammar's field."""
        trial = copy.copy(params)
        trial.structured_outputs = copy.copy(params.structured_outputs)
        engine.input_processor._validate_params(trial)


OLDER_FRONT_ENDS[SERVING_MODULE] = Vllm013FrontEnd()
chat_completions.patch.assumes(
    f"{SERVING_MODULE}:OpenAIServing._normalize_prompt_tokens_to_input", optional=True
)
