"""Our reply parser as a subclass of vllm's `ReasoningParser`.

The engine asks it when a grammar may start. Chat completions parse text with it only if the
operator chose another tool parser. Otherwise they use `ReplyReader`, which knows how a reply ended.
"""

from collections.abc import Sequence
from typing import Any

from vllm.reasoning import ReasoningParser
from vllm.tool_parsers.abstract_tool_parser import DeltaMessage

from dsv4_patch.chat import ReplyContext, ReplyParser, protocol
from dsv4_patch.chat.fields import Field
from dsv4_patch.chat.request import read_thinking
from dsv4_patch.chat.waiting_grammar import last_think_tag


class V4ReasoningParser(ReasoningParser):  # type: ignore[misc]
    def __init__(self, tokenizer: object, *args: Any, **kwargs: Any) -> None:
        super().__init__(tokenizer, *args, **kwargs)
        options = Field({"chat_template_kwargs": kwargs.get("chat_template_kwargs")})
        self._context = ReplyContext(thinking=read_thinking(options)[0])
        self._open = self.vocab.get(protocol.THINK_OPEN)
        self._close = self.vocab.get(protocol.THINK_CLOSE)

    def is_reasoning_end(self, input_ids: Sequence[int]) -> bool:
        tags = (self._open, self._close)
        return self._close is None or last_think_tag(input_ids, tags) == self._close

    def extract_content_ids(self, input_ids: list[int]) -> list[int]:
        return input_ids[input_ids.index(self._close) + 1 :] if self._close in input_ids else []

    def extract_reasoning(self, model_output: str, request: object) -> tuple[str | None, str]:
        reply = ReplyParser.parse(self._context, model_output)
        return reply.reasoning, reply.content or ""

    def extract_reasoning_streaming(
        self,
        previous_text: str,
        current_text: str,
        delta_text: str,
        previous_token_ids: Sequence[int],
        current_token_ids: Sequence[int],
        delta_token_ids: Sequence[int],
    ) -> object:
        """Splits a delta at `</think>`. That tag is one token, so no delta ends inside it.

        This keeps no state, because one instance serves all the choices.
        """
        if not self._context.thinking or protocol.THINK_CLOSE in previous_text:
            return DeltaMessage(content=delta_text)
        reasoning, _, content = delta_text.partition(protocol.THINK_CLOSE)
        return DeltaMessage(reasoning=reasoning or None, content=content or None)
