"""Tracks the token ids that the engine generates, because vllm's responses may leave them out."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from dsv4_patch.apis import Json
from dsv4_patch.chat import ReplyContext, Spelling
from dsv4_patch.chat.characters import finished_length
from dsv4_patch.chat.protocol import THINK_CLOSE, THINK_OPEN
from dsv4_patch.chat.tokenizer import HfTokenizer
from dsv4_patch.chat.waiting_grammar import last_think_tag


class Generation:
    """What the engine has generated for one prompt, in all of its choices."""

    def __init__(
        self,
        context: ReplyContext,
        prompt_ids: Sequence[int],
        tokenizer: HfTokenizer,
        echo: str,
        grammar: Json | None = None,
    ) -> None:
        self.context = context
        self.echo = echo
        # The fields of a `structured_outputs` that replaces the request's own.
        self.grammar = grammar
        # The key of these two is the index of a choice.
        self.spellings: dict[int, Spelling] = {}
        self.reasoning_tokens: Counter[int] = Counter()
        # What earlier requests generated, if a prefill/decode proxy is resuming their reply.
        self.resumed_text = ""
        self.resumed_length = 0
        self.resumes_inside_answer = False
        # The `prompt_tokens_details` of a usage, which come with the engine's first output.
        self.cache_use: dict[str, int] | None = None
        self._prompt_ids = prompt_ids
        self._tokenizer = tokenizer
        self._think_tags = tokenizer.convert_tokens_to_ids([THINK_OPEN, THINK_CLOSE])
        self._think_close = self._think_tags[1]
        self._thinking_choices: set[int] = set()

    def begin(self, ids: Sequence[int], choices: int, skip_special_tokens: bool) -> bool:
        """Records the prompt ids that the engine gets. Returns whether they end in reasoning."""
        written = len(self._prompt_ids)
        is_resumed = len(ids) > written and ids[:written] == self._prompt_ids
        resumed = ids[written:] if is_resumed else ()
        if self.context.thinking and not resumed:
            # These may not be the ids that we wrote: a client can send its own, or truncate ours.
            is_closed = last_think_tag(ids, self._think_tags) == self._think_close
            self.context = replace(self.context, thinking=not is_closed)
        for choice in range(choices):
            self.spellings[choice] = Spelling(self._tokenizer, skip_special_tokens)
            if self.context.thinking:
                self._thinking_choices.add(choice)
            self.add(choice, resumed)
        is_thinking = bool(self._thinking_choices)
        if resumed:
            self.resumed_length = len(resumed)
            self.resumed_text = self._tokenizer.decode(
                resumed[: finished_length(self._tokenizer, resumed)],
                skip_special_tokens=skip_special_tokens,
            )
            self.resumes_inside_answer = not is_thinking and resumed[-1] != self._think_close
        return is_thinking

    def add(self, choice: int, ids: Sequence[int]) -> None:
        """Records the next ids of one choice."""
        self.spellings[choice].add(ids)
        if choice in self._thinking_choices:
            if self._think_close in ids:
                ids = ids[: ids.index(self._think_close)]
                self._thinking_choices.remove(choice)
            self.reasoning_tokens[choice] += len(ids)
