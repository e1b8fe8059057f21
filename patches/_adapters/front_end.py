"""How the API server takes a prompt and reports a bad request.

`FrontEnd` describes vllm 0.20.0 and later. The code for an older release adds a subclass to
`OLDER_FRONT_ENDS`, so that nothing here depends on that code.
"""

import copy
from collections.abc import Sequence
from functools import cache
from typing import Any, Protocol, cast

from dsv4_patch.apis import Json
from dsv4_patch.chat import Conversation, Prompt
from dsv4_patch.chat.tokenizer import HfTokenizer
from dsv4_patch.overlay.process import current_overlay
from dsv4_patch.overlay.seams import Seam
from dsv4_patch.patches._adapters.api_requests import ToolRequest
from dsv4_patch.patches._adapters.sampling_params import SamplingParams
from dsv4_patch.patches._adapters.serving import AsyncMethod, EngineClient, ModelHandler

# How an error names the fields that become a grammar.
GRAMMAR_FIELDS = "response_format (or structured_outputs)"

# What `preprocess_chat` returns: the messages, and a list of one prompt for the engine.
Preprocessed = tuple[list[Json], list[Json]]


class _Renderer(Protocol):
    tokenizer: HfTokenizer


class _HasRenderer(Protocol):
    renderer: _Renderer


class WrittenPrompt(list[Json]):
    """A finished prompt, which vllm passes around in place of the list of messages.

    The list holds only the last message, because vllm reads no other.
    """

    def __init__(self, conversation: Conversation, prompt: Prompt, ids: list[int]) -> None:
        last = conversation.messages[-1]
        super().__init__([{"role": last.role, "content": last.content}])
        self.ids = ids
        self.text = prompt.text


class FrontEnd:
    # Whether `include_reasoning: false` also withholds the logprobs and token ids.
    hides_reasoning_tokens = True
    # Whether vllm checks the sampling options only when the reply is first read. A stream has
    # sent the status 200 by then.
    checks_sampling_late = True

    @property
    def client_error(self) -> type[Exception]:
        """The exception that vllm turns into a 400. From vllm 0.27.0 it is not a ValueError."""
        from vllm.exceptions import VLLMValidationError

        return cast(type[Exception], VLLMValidationError)

    def tokenizer(self, handler: ModelHandler, arguments: Sequence[Any]) -> HfTokenizer:
        """Finds the tokenizer, given the arguments of `preprocess_chat` after the request."""
        return cast(_HasRenderer, handler).renderer.tokenizer

    async def finish_prompt(
        self,
        stock: AsyncMethod,
        handler: ModelHandler,
        request: ToolRequest,
        prompt: WrittenPrompt,
        tokenizer: HfTokenizer,
        options: Json,
    ) -> Preprocessed:
        """Does the rest of `preprocess_chat`. The `renderer` patch takes the prompt out again."""
        return cast(Preprocessed, await stock(handler, request, prompt, **options))

    def update_grammar(self, engine: EngineClient, prompt: object, params: SamplingParams) -> None:
        """Makes a grammar that was put into `params` just before `generate` take effect."""

    def check_sampling(self, engine: EngineClient, params: SamplingParams) -> None:
        """Runs vllm's check of the sampling options now. An error names a bad grammar's field."""
        # The check edits its argument.
        trial = copy.copy(params)
        trial.structured_outputs = None
        engine.input_processor._validate_params(trial, ("generate",))
        if params.structured_outputs:
            trial.structured_outputs = copy.copy(params.structured_outputs)
            try:
                engine.input_processor._validate_params(trial, ("generate",))
            except Exception as error:
                raise self.client_error(f"{GRAMMAR_FIELDS}: {error}") from None


# The key is a module that only the older release has.
OLDER_FRONT_ENDS: dict[str, FrontEnd] = {}


@cache
def front_end() -> FrontEnd:
    """Returns the description of the installed release."""
    upstream = current_overlay().upstream
    for module, older in OLDER_FRONT_ENDS.items():
        if upstream.find(Seam.parse(module)):
            return older
    return FrontEnd()
