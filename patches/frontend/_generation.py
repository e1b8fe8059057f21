"""Follows the token ids that the engine generates, which stock's responses may not carry."""

import inspect
from collections import Counter
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from dataclasses import replace
from functools import cache
from typing import Any

from dsv4_patch.apis import Json
from dsv4_patch.chat import ReplyContext, Spelling
from dsv4_patch.chat.characters import finished_length
from dsv4_patch.chat.protocol import THINK_CLOSE, THINK_OPEN
from dsv4_patch.chat.waiting_grammar import last_think_tag


class Generation:
    """The replies to one prompt."""

    def __init__(
        self, context: ReplyContext, prompt_ids: Sequence[int], tokenizer: Any, echo: str
    ) -> None:
        self.context = context
        self.echo = echo
        # These two are by choice.
        self.spellings: dict[int, Spelling] = {}
        self.reasoning_tokens: Counter[int] = Counter()
        # What earlier requests generated, if a prefill/decode proxy is resuming their reply.
        self.resumed_text = ""
        self.resumed_length = 0
        self._prompt_ids = prompt_ids
        self._tokenizer = tokenizer
        self._think_tags = tokenizer.convert_tokens_to_ids([THINK_OPEN, THINK_CLOSE])
        self._thinking_choices: set[int] = set()

    def begin(self, ids: Sequence[int], params: Any) -> bool:
        """Takes the ids that the engine is given. Returns whether they end inside reasoning."""
        written = len(self._prompt_ids)
        is_resumed = len(ids) > written and ids[:written] == self._prompt_ids
        resumed = ids[written:] if is_resumed else ()
        if self.context.thinking and not resumed:
            # The ids may be a client's own, or have been truncated.
            is_closed = last_think_tag(ids, self._think_tags) == self._think_tags[1]
            self.context = replace(self.context, thinking=not is_closed)
        for choice in range(params.n):
            self.spellings[choice] = Spelling(self._tokenizer, params.skip_special_tokens)
            if self.context.thinking:
                self._thinking_choices.add(choice)
            self._see(choice, resumed)
        is_thinking = bool(self._thinking_choices)
        if resumed:
            self.resumed_length = len(resumed)
            self.resumed_text = self._tokenizer.decode(
                resumed[: finished_length(self._tokenizer, resumed)],
                skip_special_tokens=params.skip_special_tokens,
            )
            if not is_thinking and resumed[-1] != self._think_tags[1]:
                # A grammar would begin again, in the middle of the call or of the JSON.
                params.structured_outputs = None
        return is_thinking

    async def watched(self, outputs: AsyncGenerator[Any, None]) -> AsyncGenerator[Any, None]:
        async with aclosing(outputs):
            async for output in outputs:
                for choice in output.outputs:
                    self._see(choice.index, choice.token_ids)
                yield output

    def _see(self, choice: int, ids: Sequence[int]) -> None:
        self.spellings[choice].add(ids)
        if choice in self._thinking_choices:
            if self._think_tags[1] in ids:
                ids = ids[: ids.index(self._think_tags[1])]
                self._thinking_choices.remove(choice)
            self.reasoning_tokens[choice] += len(ids)


class WatchedEngine:
    """Shows each `Generation` its ids, and tells the engine what a reasoning parser would have."""

    def __init__(self, engine: Any, generations: list[Generation], splits_reasoning: bool) -> None:
        self._engine = engine
        # The prompt step fills the list before the first call takes from it.
        self._generations = iter(generations)
        self._splits_reasoning = splits_reasoning

    def __getattr__(self, name: str) -> Any:
        return getattr(self._engine, name)

    def generate(self, prompt: Any, sampling_params: Any, *args: Any, **kwargs: Any) -> Any:
        generation = next(self._generations, None)
        # A beam search asks for one token at a time, and is read by its text alone.
        if generation is None:
            return self._engine.generate(prompt, sampling_params, *args, **kwargs)
        ids = prompt["prompt_token_ids"] if isinstance(prompt, dict) else ()
        thinking = generation.begin(ids, sampling_params)
        if self._splits_reasoning:
            for_grammars = {
                "reasoning_ended": not thinking,
                "reasoning_parser_kwargs": {"chat_template_kwargs": thinking_switches(thinking)},
            }
            taken = _parameters(type(self._engine).generate)
            kwargs |= {name: value for name, value in for_grammars.items() if name in taken}
        return generation.watched(self._engine.generate(prompt, sampling_params, *args, **kwargs))


def thinking_switches(thinking: bool) -> Json:
    """This is all that one of vllm's parsers is told about the prompt."""
    return {"thinking": thinking, "enable_thinking": thinking}


@cache
def _parameters(function: Any) -> frozenset[str]:
    return frozenset(inspect.signature(function).parameters)
