"""One request whose reply is ours to read: stock serves it with its parsers out of the way."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any

from dsv4_patch.apis import Json
from dsv4_patch.chat import ReplyContext, Spelling
from dsv4_patch.chat.reply_reader import RECOMPUTED, ReplyOptions
from dsv4_patch.patches.frontend._generation import Generation, WatchedEngine, thinking_switches
from dsv4_patch.patches.frontend._request_body import declares
from dsv4_patch.patches.frontend._writer import writer_for

_CURRENT: ContextVar["Turn | None"] = ContextVar("dsv4_turn", default=None)


@dataclass
class Turn:
    # If not, a parser that the operator chose is to read the reply.
    reads_reply: bool
    splits_reasoning: bool
    takes_calls: bool
    # The server is a decode node that may hand a request back to its proxy.
    recomputes: bool = False
    # Fields of the chat-completions body that stock's request does not hold.
    sent: Json = field(default_factory=dict)

    # The prompt step adds one for each conversation, of which only a batch has several.
    generations: list[Generation] = field(default_factory=list)

    @classmethod
    def of(cls, serving: Any, is_forced: bool) -> "Turn":
        tools, reasoning = _parser_names(serving)
        if writer_for(serving.model_config):
            knows_reasoning = not reasoning or _is_v4(reasoning) or "deepseek" in reasoning
            reads_reply = knows_reasoning and (not tools or _is_v4(tools))
        else:
            # Another encoder need not take a prefilled call, so forcing one is left to vllm.
            reads_reply = _is_v4(tools or reasoning) and not is_forced
        engine = getattr(serving, "engine_client", None)
        scheduler = engine and engine.vllm_config.scheduler_config.scheduler_cls
        return cls(
            reads_reply,
            splits_reasoning=bool(reasoning),
            takes_calls=bool(tools),
            recomputes="Recompute" in str(scheduler),
        )

    @staticmethod
    def current() -> "Turn | None":
        return _CURRENT.get()

    @contextmanager
    def begun(self) -> Iterator[None]:
        token = _CURRENT.set(self)
        try:
            yield
        finally:
            _CURRENT.reset(token)

    def prompt_ends(
        self, context: ReplyContext, ids: Sequence[int], tokenizer: Any, echo: str
    ) -> None:
        self.generations.append(Generation(context, ids, tokenizer, echo))

    def reply_options(self, request: Any, conversation: int = 0) -> ReplyOptions:
        generation = self.generations[conversation]
        stops = getattr(request, "stop", None) or ()
        return replace(
            self.options_for(request, generation.context, generation.spellings),
            echo=generation.echo if declares(request, "echo") and request.echo else "",
            may_be_recomputed=self.recomputes and RECOMPUTED not in stops,
            resumed=generation.resumed_text,
        )

    def options_for(
        self, request: Any, context: ReplyContext, spellings: Mapping[int, Spelling]
    ) -> ReplyOptions:
        """For a reply that need not have been generated here."""
        return ReplyOptions(
            context,
            reasoning_fields=("reasoning",) if self.splits_reasoning else (),
            include_reasoning=getattr(request, "include_reasoning", True),
            parallel_calls=getattr(request, "parallel_tool_calls", None) is not False,
            spellings=spellings,
        )

    def reasoning_tokens(self) -> int:
        return sum(generation.reasoning_tokens.total() for generation in self.generations)

    def tokens_before_answer(self) -> int:
        """Of the first choice so far: the reasoning's, and the tag that ends it."""
        (generation,) = self.generations
        if not (self.splits_reasoning and generation.context.thinking):
            return 0
        return generation.reasoning_tokens[0] + 1

    def without_parsers(self, serving: Any) -> Any:
        """A copy for this request alone. vllm 0.13.0 must still see that it has a tool parser."""
        raw = copy.copy(serving)
        for name in ("parser", "parser_cls", "reasoning_parser", "reasoning_parser_cls"):
            if hasattr(raw, name):
                setattr(raw, name, None)
        raw.engine_client = WatchedEngine(
            serving.engine_client, self.generations, self.splits_reasoning
        )
        return raw


def set_thinking(request: Any, thinking: bool) -> None:
    options = request.chat_template_kwargs or {}
    request.chat_template_kwargs = {**options, **thinking_switches(thinking)}


def _parser_names(serving: Any) -> tuple[str, str]:
    """The names of the tool and reasoning parsers' classes."""
    unified = getattr(serving, "parser_cls", None) or getattr(serving, "parser", None)
    tools, reasoning = (
        getattr(unified, f"{kind}_cls", None) if unified else getattr(serving, kind, None)
        for kind in ("tool_parser", "reasoning_parser")
    )
    return getattr(tools, "__name__", "").lower(), getattr(reasoning, "__name__", "").lower()


def _is_v4(name: str) -> bool:
    return name.removeprefix("deepseek").startswith("v4") and "v41" not in name
