"""Stands in for the model. It sees only prompts, and plays a scenario's turns in order."""

import re
from collections.abc import Callable, Generator
from dataclasses import dataclass, replace

from devkit.clients.reply import Reply
from devkit.clients.workspace import Failure
from dsv4_patch.chat.protocol import ASSISTANT, EOS, THINK_CLOSE, THINK_OPEN

SUMMARY = "So far I have printed several pages of the ledger, and I have yet to close it."
LEDGER_LINE = "ledger line"


@dataclass(frozen=True)
class Prompt:
    text: str

    @property
    def tools(self) -> list[str]:
        return re.findall(r'\{"name": "([^"]+)", "description"', self.text)

    @property
    def news(self) -> str:
        """What has come since the model's last turn."""
        return self.text.rpartition(EOS)[2]

    @property
    def opening(self) -> str:
        """The start of the reply, which the prompt ends with."""
        return self.text.rpartition(ASSISTANT)[2]

    def expect(self, text: str, what: str) -> None:
        if text not in self.news:
            raise Failure(f"the model did not get {what}, but: {self.news[-400:]!r}")


# Yields a reply, and is sent the prompt that follows.
Turns = Generator[Reply, Prompt, None]


class Model:
    def __init__(self, play: Callable[[Prompt], Turns], main_tool: str) -> None:
        """Only the prompts of the conversation itself list `main_tool`."""
        self.failure: Failure | None = None
        self._play = play
        self._main_tool = main_tool
        self._turns: Turns | None = None
        self._has_just_summarised = False

    def answer(self, prompt: Prompt) -> Reply:
        reply = self._choose(prompt)
        if not reply.is_aside:
            self._has_just_summarised = reply.is_summary
        if prompt.opening == THINK_OPEN:
            return replace(reply, reasoning=reply.reasoning or "That is simple.")
        return replace(reply, reasoning=None, forced=prompt.opening.removeprefix(THINK_CLOSE))

    def _choose(self, prompt: Prompt) -> Reply:
        if self._asks_for_a_summary(prompt):
            return Reply(f"<summary>\n{SUMMARY}\n</summary>", is_summary=True)
        if self._main_tool not in prompt.tools:
            return Reply("Nothing to add.", is_aside=True)
        try:
            if prompt.opening != THINK_OPEN:
                raise Failure("thinking is off")
            if self._turns:
                return self._turns.send(prompt)
            self._turns = self._play(prompt)
            return next(self._turns)
        except StopIteration:
            self.failure = self.failure or Failure("it went on after the last answer")
        except Failure as failure:
            self.failure = self.failure or failure
        return Reply("I give up.")

    def _asks_for_a_summary(self, prompt: Prompt) -> bool:
        has_grown = LEDGER_LINE in prompt.text or SUMMARY in prompt.text
        asks = bool(re.search("(?i)summar|snapshot", prompt.news))
        goes_on_from_one = self._has_just_summarised and self._main_tool in prompt.tools
        return has_grown and asks and not goes_on_from_one
