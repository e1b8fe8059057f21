"""Our reply parser as a subclass of vllm's `Parser`, for the derender endpoint.

That endpoint gets the token ids of a reply, together with the request that they answer.
"""

import sys
from collections.abc import Sequence
from typing import Any, Protocol

from dsv4_patch.apis.chat_reply import REASONING_FIELDS, ChoiceParser
from dsv4_patch.chat import ReplyContext, Spelling, encode
from dsv4_patch.chat.fields import Field
from dsv4_patch.chat.protocol import EOS
from dsv4_patch.chat.reply import Event, Reply
from dsv4_patch.chat.request import without_force
from dsv4_patch.chat.tools import read_tools
from dsv4_patch.patches._adapters.api_requests import ChatRequest, forces_a_call
from dsv4_patch.patches._adapters.grammars import gets_call_grammar
from dsv4_patch.patches._adapters.serving import ModelHandler, default_template_kwargs
from dsv4_patch.patches.frontend._request_body import chat_body
from dsv4_patch.patches.frontend._turn import Turn
from dsv4_patch.patches.frontend._writer import PromptWriter


class Derenderer(ModelHandler, Protocol):
    parser: type | None


def with_our_parser(derenderer: Derenderer, writer: PromptWriter, turn: Turn) -> type:
    """Returns a subclass of the derenderer's parser class. vllm makes an instance per choice."""
    stock: Any = derenderer.parser
    protocol = sys.modules["vllm.parser.abstract_parser"]

    def context_of(request: ChatRequest) -> ReplyContext:
        """Works out how the prompt ended, which the render endpoint wrote for this request."""
        may_call = turn.parses_calls and request.tool_choice != "none"
        tools = [tool.model_dump() for tool in request.tools or () if may_call]
        options = dict(request.chat_template_kwargs or {})
        if not request.messages:
            # The render endpoint has recorded its thinking mode in the options.
            return ReplyContext(bool(options.get("thinking")), read_tools(Field(tools, "tools")))
        # `chat_body` removes the messages from the options, and the next choice needs them too.
        own = request.model_copy(update={"chat_template_kwargs": options})
        body = chat_body(derenderer, own, request.messages, tools, {})
        body["tool_choice"] = (
            without_force(body.get("tool_choice")) if turn.parses_calls else "none"
        )
        return encode(writer.read(body, default_template_kwargs(derenderer)), writer.revision).reply

    class V4Parser(stock):  # type: ignore[misc]
        _choice: ChoiceParser | None = None
        _uses_json: bool | None = None

        def parse(self, model_output: str, request: ChatRequest, **options: Any) -> object:
            if self._calls_in_json(request):
                return super().parse(model_output, request, **options)
            ids = options["model_output_token_ids"]
            reply = Reply.of(self._read(model_output, ids, request, finished=True))
            calls = [protocol.FunctionCall(**call._asdict()) for call in reply.calls]
            return reply.reasoning, reply.content, calls or None

        def parse_delta(self, **delta: Any) -> object:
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
                for name in (*REASONING_FIELDS, "content")
            }
            calls = [call for part in parts for call in part.get("tool_calls", ())]
            return protocol.DeltaMessage(**texts, tool_calls=calls) if parts else None

        def _read(
            self, text: str, ids: Sequence[int], request: ChatRequest, finished: bool
        ) -> list[Event]:
            """Parses the next text. vllm passes no finish reason, so we look for EOS in the ids."""
            reader = self._choice_parser(request).reader
            self._spelling.add(ids)
            by_model = self.model_tokenizer.eos_token_id in ids[-1:]
            reason = ("stop" if by_model else "length") if finished else None
            return reader.read(text.removesuffix(EOS) if by_model else text, reason, None)

        def _choice_parser(self, request: ChatRequest) -> ChoiceParser:
            if self._choice is None:
                self._spelling = Spelling(self.model_tokenizer, skip_special_tokens=False)
                options = turn.options_for(request, context_of(request), {0: self._spelling})
                self._choice = ChoiceParser(options)
            return self._choice

        def _calls_in_json(self, request: ChatRequest) -> bool:
            """Whether the call is in JSON, as a forced call is if vllm has no DSML grammar."""
            if self._uses_json is None:
                self._uses_json = forces_a_call(request) and not gets_call_grammar(
                    request, stock, self.model_tokenizer
                )
            return self._uses_json

    return V4Parser
