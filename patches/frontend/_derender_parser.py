"""Our parser behind vllm's `Parser` interface, for replies that come as ids with their request."""

import sys
from collections.abc import Sequence
from typing import Any

from dsv4_patch.apis.chat_reply import ChoiceParser
from dsv4_patch.chat import ReplyContext, Spelling, encode
from dsv4_patch.chat.fields import Field
from dsv4_patch.chat.protocol import EOS
from dsv4_patch.chat.reply import Event, Reply
from dsv4_patch.chat.request import read_tools
from dsv4_patch.patches.frontend._call_grammar import use_call_grammar
from dsv4_patch.patches.frontend._request_body import chat_body, server_defaults
from dsv4_patch.patches.frontend._turn import Turn
from dsv4_patch.patches.frontend._writer import PromptWriter


def with_our_parser(derenderer: Any, writer: PromptWriter, turn: Turn) -> type:
    """A subclass of the derenderer's parser class. vllm makes one instance for each choice."""
    stock: Any = derenderer.parser
    protocol = sys.modules["vllm.parser.abstract_parser"]

    def context_of(request: Any) -> ReplyContext:
        """Where the prompt that the render endpoint wrote for this request left off."""
        may_call = turn.takes_calls and request.tool_choice != "none"
        tools = [tool.model_dump() for tool in request.tools or () if may_call]
        options = dict(request.chat_template_kwargs or {})
        if not request.messages:
            # The render endpoint has put its own decision in these.
            return ReplyContext(bool(options.get("thinking")), read_tools(Field(tools, "tools")))
        # Reading takes the messages out of the options, and the next choice needs them too.
        own = request.model_copy(update={"chat_template_kwargs": options})
        body = chat_body(derenderer, own, request.messages, tools, {})
        body.pop("tool_choice", None)
        return encode(writer.read(body, server_defaults(derenderer)), writer.revision).reply

    class V4Parser(stock):  # type: ignore[misc]
        _choice: ChoiceParser | None = None
        _is_stocks: bool | None = None

        def parse(self, model_output: str, request: Any, **options: Any) -> Any:
            if self._calls_in_json(request):
                return super().parse(model_output, request, **options)
            ids = options["model_output_token_ids"]
            reply = Reply.of(self._read(model_output, ids, request, finished=True))
            calls = [protocol.FunctionCall(**call._asdict()) for call in reply.calls]
            return reply.reasoning, reply.content, calls or None

        def parse_delta(self, **delta: Any) -> Any:
            request = delta["request"]
            if self._calls_in_json(request):
                return super().parse_delta(**delta)
            choice = self._choice_parser(request)
            next_call = choice.reader.calls_started
            text, ids = delta["delta_text"], delta["delta_token_ids"]
            events = self._read(text, ids, request, delta["finished"])
            parts = list(choice.deltas(events, next_call))
            texts = {
                name: "".join(part.get(name, "") for part in parts) or None
                for name in ("reasoning", "content")
            }
            calls = [call for part in parts for call in part.get("tool_calls", ())]
            return protocol.DeltaMessage(**texts, tool_calls=calls) if parts else None

        def _read(self, text: str, ids: Sequence[int], request: Any, finished: bool) -> list[Event]:
            """The interface has no finish reason, but the model's own end is in the ids."""
            reader = self._choice_parser(request).reader
            self._spelling.add(ids)
            by_model = self.model_tokenizer.eos_token_id in ids[-1:]
            reason = ("stop" if by_model else "length") if finished else None
            return reader.read(text.removesuffix(EOS) if by_model else text, reason, None)

        def _choice_parser(self, request: Any) -> ChoiceParser:
            if self._choice is None:
                self._spelling = Spelling(self.model_tokenizer, skip_special_tokens=False)
                options = turn.options_for(request, context_of(request), {0: self._spelling})
                self._choice = ChoiceParser(options)
            return self._choice

        def _calls_in_json(self, request: Any) -> bool:
            """Without a DSML grammar, the render endpoint forces a call with vllm's JSON one."""
            if self._is_stocks is None:
                is_forced = request.tool_choice not in ("auto", "none", None)
                self._is_stocks = is_forced and not use_call_grammar(
                    request.model_copy(), stock, self.model_tokenizer
                )
            return self._is_stocks

    return V4Parser
