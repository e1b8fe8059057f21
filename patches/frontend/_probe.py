"""Probes a chat API at start-up: one turn must get our prompt, and its reply our parser."""

import json
from contextlib import nullcontext
from dataclasses import dataclass
from http import HTTPStatus

from dsv4_patch.apis import Json
from dsv4_patch.apis.sample_turn import BATCH, CHAT, MESSAGES, RESPONSES, TOOL, Api, SampleTurn
from dsv4_patch.chat.protocol import THINK_CLOSE, THINK_OPEN
from dsv4_patch.chat.token_cache import TokenCache
from dsv4_patch.chat.tokenizer import HfTokenizer
from dsv4_patch.overlay.instances import swapped
from dsv4_patch.overlay.process import current_overlay
from dsv4_patch.patches._adapters.app_copy import HttpReply, RecitingEngine, post
from dsv4_patch.patches._adapters.serving import (
    HttpApp,
    generates,
    has_tokenizer,
    parser_flags,
    tokenizer_of,
)
from dsv4_patch.patches._servers import V4_FLAG_VALUE
from dsv4_patch.patches.frontend._hooks import KEPT_BODY
from dsv4_patch.patches.frontend._turn import Turn
from dsv4_patch.patches.frontend._writer import PromptWriter, writer_for

_SHOWN_CHARACTERS = 200


def fault_in(api: Api, app: HttpApp, uses_our_parser: bool = True) -> str | None:
    """Says what is wrong with the turn. It asks for no more than the server's flags promise."""
    config = app.state.vllm_config.model_config
    if not (has_tokenizer(config) and generates(config)):
        return None
    overlay = current_overlay()
    if not overlay.fits(overlay.named("chat-completions")):
        # Its probe has failed, which stops the server. The other APIs would only repeat that.
        return None
    writer = writer_for(config)
    probe = _Probe(api, app, tokenizer_of(app), writer)
    with swapped(writer.tokenizer, "cache", TokenCache(max_bytes=0)) if writer else nullcontext():
        if app.state.engine_client is None:
            return probe.fault_in_rendering()
        return probe.fault_in_serving(uses_our_parser)


@dataclass(frozen=True)
class _Probe:
    api: Api
    app: HttpApp
    tokenizer: HfTokenizer
    # None if vllm writes the prompts, as from a chat template.
    writer: PromptWriter | None

    def fault_in_rendering(self) -> str | None:
        """Probes a server that has no engine, and only renders prompts."""
        if self.api is not CHAT or self.writer is None:
            return None
        turn = SampleTurn(thinks=True, calls=False, quotes_a_tag=False)
        reply = self._post(f"{CHAT.path}/render", CHAT.body(turn), engine=None)
        if reply.status != HTTPStatus.OK:
            return self._refused(reply)
        return self._fault_in_prompt(self.writer, turn, json.loads(reply.text)["token_ids"])

    def fault_in_serving(self, uses_our_parser: bool) -> str | None:
        # The flags count too, in case `Turn` can no longer find vllm's parsers.
        found = Turn.of(self.app.state.openai_serving_chat, is_forced=False)
        has_v4_tools, has_v4_reasoning = (flag == V4_FLAG_VALUE for flag in parser_flags(self.app))
        parses = uses_our_parser and (found.parses_reply or (has_v4_tools and has_v4_reasoning))
        if self.writer is None and not (parses and self.api in (CHAT, BATCH)):
            return None
        turn = SampleTurn(
            thinks=found.splits_reasoning or has_v4_reasoning,
            calls=parses and self.api.takes_tools and (found.parses_calls or has_v4_tools),
            quotes_a_tag=len(self._ids(THINK_CLOSE)) == 1,
        )
        fault = self._fault_in_turn(turn, parses, stream=False)
        if parses and self.api.streams and not fault:
            return self._fault_in_turn(turn, parses, stream=True)
        return fault

    def _fault_in_turn(self, turn: SampleTurn, parses: bool, stream: bool) -> str | None:
        generated = [token for piece in turn.generated for token in self._ids(piece)]
        engine = RecitingEngine(self.app.state.engine_client, self.tokenizer, generated)
        reply = self._post(self.api.path, self.api.body(turn) | {"stream": stream}, engine)
        if self.writer is None:
            if not self._suits(turn, engine.prompts):
                return None
        elif not engine.prompts:
            return self._refused(reply)
        elif fault := self._fault_in_prompt(self.writer, turn, engine.prompts[0]):
            return fault
        # vllm may translate so simple a turn correctly, which would hide that we did not.
        if self.api in (MESSAGES, RESPONSES) and KEPT_BODY not in reply.state:
            return f"the route {self.api.path} does not give the overlay the request's body"
        if not parses:
            return None
        if reply.status != HTTPStatus.OK:
            return self._refused(reply)
        if (answer := self.api.read(reply.text, stream)) != turn.answer:
            kind = "streamed" if stream else "whole"
            return f"a {kind} reply of {self.api.path} is {answer}, and should be {turn.answer}"
        return None

    def _fault_in_prompt(
        self, writer: PromptWriter, turn: SampleTurn, ids: list[int]
    ) -> str | None:
        ending = writer.tokenizer.token_ids(turn.end_of_prompt)
        lacks_tool = turn.calls and TOOL not in self.tokenizer.decode(ids)
        if ids[-len(ending) :] != ending or lacks_tool:
            return f"a request to {self.api.path} does not get the overlay's prompt"
        return None

    def _suits(self, turn: SampleTurn, prompts: list[list[int]]) -> bool:
        """Whether a chat template took the turn as it was meant. It may refuse, or always think."""
        endings = [self.tokenizer.decode(ids[-8:]).rstrip() for ids in prompts]
        return [ending.endswith(THINK_OPEN) for ending in endings] == [turn.thinks]

    def _post(self, path: str, body: Json, engine: RecitingEngine | None) -> HttpReply:
        model = self.app.state.vllm_config.model_config.served_model_name
        return post(self.app, engine, path, body | {"model": model})

    def _ids(self, text: str) -> list[int]:
        return list(self.tokenizer.encode(text, add_special_tokens=False))

    def _refused(self, reply: HttpReply) -> str:
        return f"{self.api.path} answers {reply.status}, {reply.text[:_SHOWN_CHARACTERS]}"
