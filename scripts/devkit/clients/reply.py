"""What the scripted model says in one turn."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from dsv4_patch.chat.protocol import BLOCK_OPENING, DSML, THINK_CLOSE


class Call(NamedTuple):
    name: str
    arguments: Mapping[str, Any]


@dataclass(frozen=True)
class Reply:
    text: str = ""
    calls: Sequence[Call] = ()
    # None if the prompt has thinking off.
    reasoning: str | None = None
    # What the prompt has already written of the calls, to force them.
    forced: str = ""
    # A client also asks for things such as titles. They are no part of the conversation.
    is_aside: bool = False
    is_summary: bool = False

    @property
    def script(self) -> str:
        """The raw output. The overlay's encoder is under test, so it does not write this."""
        said = self.text
        if self.calls:
            said += f"{BLOCK_OPENING}{''.join(map(_invoke, self.calls))}</{DSML}tool_calls>"
        if self.reasoning is None:
            return said.removeprefix(self.forced)
        return f"{self.reasoning}{THINK_CLOSE}{said}"


def _invoke(call: Call) -> str:
    parameters = "".join(
        f'<{DSML}parameter name="{key}" string="{json.dumps(isinstance(value, str))}">'
        f"{value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)}"
        f"</{DSML}parameter>\n"
        for key, value in call.arguments.items()
    )
    return f'<{DSML}invoke name="{call.name}">\n{parameters}</{DSML}invoke>\n'
