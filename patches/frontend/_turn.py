"""The state of one chat request, shared by the code that writes its prompt and parses its reply."""

import copy
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import TypeVar, cast

from dsv4_patch.apis import Json
from dsv4_patch.apis.chat_reply import REASONING_FIELDS
from dsv4_patch.apis.generation import Generation
from dsv4_patch.chat import ReplyContext, Spelling
from dsv4_patch.chat.reply_reader import RECOMPUTED, ReplyOptions
from dsv4_patch.patches._adapters.api_requests import (
    ApiRequest,
    allows_parallel_calls,
    includes_reasoning,
    stop_strings,
    wants_echo,
)
from dsv4_patch.patches._adapters.config import StructuredOutputsConfig
from dsv4_patch.patches._adapters.serving import (
    EngineClient,
    EngineServing,
    ModelHandler,
    engine_of,
    has_recompute_scheduler,
    parser_names,
    remove_parsers,
    reports_cache_use,
)
from dsv4_patch.patches.frontend._counters import count_calls
from dsv4_patch.patches.frontend._tracked_engine import TrackedEngine
from dsv4_patch.patches.frontend._writer import writer_for

_Serving = TypeVar("_Serving", bound=EngineServing)
_CURRENT: ContextVar["Turn | None"] = ContextVar("dsv4_turn", default=None)
# Sending a chunk costs several times as much as parsing a token, and nobody reads arguments live.
_LEAST_ARGUMENTS = 32


@dataclass
class Turn:
    """One request for the assistant's next turn, in any of the chat APIs."""

    # Whether our parser reads the reply. If not, the parsers that the operator chose read it.
    parses_reply: bool
    # Whether the server has a reasoning parser, and whether it has a tool parser.
    splits_reasoning: bool
    parses_calls: bool
    # Whether the server is a decode node that may hand the request back to its proxy.
    may_recompute: bool = False
    reports_cache_use: bool = False
    # None on a server that only renders.
    grammar_config: StructuredOutputsConfig | None = None
    # The fields of the chat-completions body that vllm's request object does not hold.
    set_aside: Json = field(default_factory=dict)
    # `preprocess_chat` adds one for each conversation. Only a batch request has several.
    generations: list[Generation] = field(default_factory=list)

    @classmethod
    def of(cls, handler: ModelHandler, is_forced: bool) -> "Turn":
        """Starts a turn on this server. `is_forced` says that `tool_choice` demands a call."""
        tools, reasoning = parser_names(handler)
        if writer_for(handler.model_config):
            knows_reasoning = not reasoning or _is_v4(reasoning) or "deepseek" in reasoning
            parses_reply = knows_reasoning and (not tools or _is_v4(tools))
        else:
            # We force a call by opening it in the prompt, and this prompt is not ours to write.
            parses_reply = _is_v4(tools or reasoning) and not is_forced
        engine = engine_of(handler)
        return cls(
            parses_reply,
            splits_reasoning=bool(reasoning),
            parses_calls=bool(tools),
            may_recompute=engine is not None and has_recompute_scheduler(engine),
            reports_cache_use=reports_cache_use(handler),
            grammar_config=engine.vllm_config.structured_outputs_config if engine else None,
        )

    @staticmethod
    def current() -> "Turn | None":
        """Returns the turn that is being served. A request such as /tokenize has none."""
        return _CURRENT.get()

    @contextmanager
    def as_current(self) -> Iterator[None]:
        token = _CURRENT.set(self)
        try:
            yield
        finally:
            _CURRENT.reset(token)

    def without_parsers(self, serving: _Serving) -> _Serving:
        """Returns a copy of the serving object for this request, which gives the raw text."""
        raw = copy.copy(serving)
        remove_parsers(raw)
        engine = TrackedEngine(serving.engine_client, self.generations, self.splits_reasoning)
        raw.engine_client = cast(EngineClient, engine)
        return raw

    def reply_options(self, request: ApiRequest, conversation: int = 0) -> ReplyOptions:
        """Returns the options for parsing a reply that this server generates."""
        generation = self.generations[conversation]
        return replace(
            self.options_for(request, generation.context, generation.spellings),
            echo=generation.echo if wants_echo(request) else "",
            may_be_recomputed=self.may_recompute and RECOMPUTED not in stop_strings(request),
            resumed=generation.resumed_text,
            least_arguments=_LEAST_ARGUMENTS,
            custom_tools=frozenset(
                each.name for each in generation.context.tools if each.is_custom
            ),
        )

    def options_for(
        self, request: ApiRequest, context: ReplyContext, spellings: Mapping[int, Spelling]
    ) -> ReplyOptions:
        """Returns the options for parsing a reply that any server may have generated."""
        return ReplyOptions(
            context,
            reasoning_fields=REASONING_FIELDS if self.splits_reasoning else (),
            include_reasoning=includes_reasoning(request),
            parallel_calls=allows_parallel_calls(request),
            spellings=spellings,
            on_end=count_calls,
        )

    def reasoning_tokens(self) -> int:
        return sum(generation.reasoning_tokens.total() for generation in self.generations)

    def with_reasoning_tokens(self, usage: Json, choice: int | None = None) -> Json:
        """Adds the reasoning tokens to a chat completion's usage: of one choice, or of all."""
        if not self.splits_reasoning:
            return usage
        first = self.generations[0]
        counted = self.reasoning_tokens() if choice is None else first.reasoning_tokens[choice]
        # Early in a stream, our count is ahead of vllm's. vllm's count leaves out the tokens of a
        # resumed reply, which the proxy adds later.
        generated = usage["completion_tokens"] + first.resumed_length
        return {**usage, "completion_tokens_details": {"reasoning_tokens": min(counted, generated)}}

    def streamed_usage(self, usage: Json, choice: int | None) -> Json:
        """Completes a chunk's usage. Most releases count cached tokens only in the last chunk."""
        if self.reports_cache_use and not usage["completion_tokens"]:
            usage = {"prompt_tokens_details": self.generations[0].cache_use, **usage}
        return self.with_reasoning_tokens(usage, choice)

    def tokens_before_answer(self) -> int:
        """Counts the first choice's reasoning tokens so far, plus one for `</think>`."""
        (generation,) = self.generations
        if not (self.splits_reasoning and generation.context.thinking):
            return 0
        return generation.reasoning_tokens[0] + 1


def _is_v4(parser_name: str) -> bool:
    return parser_name.removeprefix("deepseek").startswith("v4") and "v41" not in parser_name
