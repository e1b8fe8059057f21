"""One request whose reply is ours to read: stock serves it with its parsers out of the way."""

import copy
import inspect
from collections import Counter
from collections.abc import AsyncGenerator, Iterator, Sequence
from contextlib import aclosing, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

from dsv4_patch.apis import Json
from dsv4_patch.chat import ReplyContext
from dsv4_patch.chat.protocol import THINK_CLOSE, THINK_OPEN
from dsv4_patch.chat.waiting_grammar import last_think_tag
from dsv4_patch.patches.frontend._writer import writer_for

_CURRENT: ContextVar["Turn | None"] = ContextVar("dsv4_turn", default=None)


@dataclass
class Turn:
    # If not, a parser that the operator chose is to read the reply.
    reads_reply: bool
    splits_reasoning: bool
    takes_calls: bool
    # Fields of the chat-completions body that stock's request does not hold.
    sent: Json = field(default_factory=dict)

    # The prompt step sets these.
    context: ReplyContext = field(default_factory=ReplyContext)
    echo: str = ""
    think_tags: Sequence[int] = ()

    # By choice.
    reasoning_tokens: Counter[int] = field(default_factory=Counter)

    @classmethod
    def of(cls, serving: Any, is_forced: bool) -> "Turn":
        tools, reasoning = _parser_names(serving)
        if writer_for(serving.model_config):
            knows_reasoning = not reasoning or _is_v4(reasoning) or "deepseek" in reasoning
            reads_reply = knows_reasoning and (not tools or _is_v4(tools))
        else:
            # Another encoder need not take a prefilled call, so forcing one is left to vllm.
            reads_reply = _is_v4(tools or reasoning) and not is_forced
        return cls(reads_reply, splits_reasoning=bool(reasoning), takes_calls=bool(tools))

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

    def prompt_ends(self, context: ReplyContext, tokenizer: Any) -> None:
        self.context = context
        self.think_tags = tokenizer.convert_tokens_to_ids([THINK_OPEN, THINK_CLOSE])

    def without_parsers(self, serving: Any) -> Any:
        """A copy for this request alone. vllm 0.13.0 must still see that it has a tool parser."""
        raw = copy.copy(serving)
        for name in ("parser", "parser_cls", "reasoning_parser", "reasoning_parser_cls"):
            if hasattr(raw, name):
                setattr(raw, name, None)
        raw.engine_client = _WatchedEngine(serving.engine_client, self)
        return raw


class _WatchedEngine:
    """Does for the engine what stock would have asked its reasoning parser to."""

    def __init__(self, engine: Any, turn: Turn) -> None:
        self._engine = engine
        self._turn = turn

    def __getattr__(self, name: str) -> Any:
        return getattr(self._engine, name)

    def generate(self, prompt: Any, *args: Any, **kwargs: Any) -> Any:
        turn = self._turn
        # A prefill-decode proxy resumes a reply with ids that include its beginning.
        ids = prompt["prompt_token_ids"] if isinstance(prompt, dict) else ()
        if turn.context.thinking and last_think_tag(ids, turn.think_tags) == turn.think_tags[1]:
            turn.context = replace(turn.context, thinking=False)
        thinking = turn.context.thinking
        if not turn.splits_reasoning:
            return self._engine.generate(prompt, *args, **kwargs)
        for_grammars = {
            "reasoning_ended": not thinking,
            "reasoning_parser_kwargs": {"chat_template_kwargs": _thinking_switches(thinking)},
        }
        taken = _parameters(type(self._engine).generate)
        kwargs |= {name: value for name, value in for_grammars.items() if name in taken}
        outputs = self._engine.generate(prompt, *args, **kwargs)
        return self._counted(outputs) if thinking else outputs

    async def _counted(self, outputs: AsyncGenerator[Any, None]) -> AsyncGenerator[Any, None]:
        close, closed = self._turn.think_tags[1], set()
        async with aclosing(outputs):
            async for output in outputs:
                for choice in output.outputs:
                    if choice.index not in closed:
                        ids = choice.token_ids
                        if close in ids:
                            ids = ids[: ids.index(close)]
                            closed.add(choice.index)
                        self._turn.reasoning_tokens[choice.index] += len(ids)
                yield output


def set_thinking(request: Any, thinking: bool) -> None:
    options = request.chat_template_kwargs or {}
    request.chat_template_kwargs = {**options, **_thinking_switches(thinking)}


def _thinking_switches(thinking: bool) -> Json:
    """This is all that one of vllm's parsers is told about the prompt."""
    return {"thinking": thinking, "enable_thinking": thinking}


@cache
def _parameters(function: Any) -> frozenset[str]:
    return frozenset(inspect.signature(function).parameters)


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
