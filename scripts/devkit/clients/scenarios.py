"""Each scenario is a user's side, the model's turns, and what must be true in the end."""

import base64
import json
import re
from abc import ABC, abstractmethod
from typing import Generic, TypeVar

from devkit.clients.client import Client, Done
from devkit.clients.clis import ClaudeCode, Cli, Opencode, QwenCode
from devkit.clients.frameworks import Framework
from devkit.clients.model import LEDGER_LINE, SUMMARY, Prompt, Turns
from devkit.clients.page import WINDOW
from devkit.clients.reply import Call, Reply
from devkit.clients.workspace import Failure, Workspace

C = TypeVar("C", bound=Client)

_SMALL_WINDOW = 32768
_TASK = "Mend total.sh, and run it."
_WRONG, _RIGHT = "total=$((200 - 37))", "total=$((200 + 37))"
# On a busy machine, qwen-code may lose what a command prints just before it exits.
_PROGRAM = '{}\necho "$total" > total.txt\necho "The total is $total."\nsleep 1\n'
_NOTE = "合计 must be a sum. A typed </think> is only text."
_LEDGER_TASK = "Print the ledger, and close it."
_LAST_QUESTION, _LAST_ANSWER = "Is that all?", "That is all, and it works."
_PNG = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mP8z8BQDwAEhQGAhKmMIQAAAABJRU5ErkJggg=="  # noqa: E501


class Scenario(ABC, Generic[C]):
    name: str
    suits: type | tuple[type, ...] = Client
    # The server's `max_model_len`, and what the client is told about it.
    window = told_window = WINDOW
    # Whether the server is to refuse some requests.
    has_refusals = False

    def __init__(self, client: C, workspace: Workspace) -> None:
        self.client = client
        self.workspace = workspace
        self.project = workspace.project

    @abstractmethod
    def use(self) -> None:
        """Runs the client, and raises `Failure` unless it has done its job."""

    @abstractmethod
    def play(self, prompt: Prompt) -> Turns: ...

    def _expect_file(self, name: str, content: str) -> None:
        path = self.project / name
        if not path.exists() or path.read_text() != content:
            raise Failure(f"{name} does not hold {content!r}")


class Loop(Scenario[C]):
    """Reads two files at once, edits one, runs it, and then answers a second question."""

    name = "loop"

    def use(self) -> None:
        (self.project / "total.sh").write_text(_PROGRAM.format(_WRONG))
        (self.project / "note.txt").write_text(f"{_NOTE}\n")
        self._converse()
        self._expect_file("total.sh", _PROGRAM.format(_RIGHT))
        self._expect_file("total.txt", "237\n")

    def _converse(self) -> None:
        _expect_answer(self.client.converse(self.workspace, _TASK, _LAST_QUESTION))

    def play(self, prompt: Prompt) -> Turns:
        yield from self._mend("I will read both files.")
        prompt = yield Reply("It now prints **237**.", reasoning="It ran, and the total is right.")
        prompt.expect(_LAST_QUESTION, "the second question")
        yield Reply(_LAST_ANSWER)

    def _mend(self, remark: str) -> Turns:
        """Some of this tempts a client to rewrite it: a last newline, and a needless `cd`."""
        client, program = self.client, self.project / "total.sh"
        reads = [client.read(program), client.read(self.project / "note.txt")]
        prompt = yield Reply(remark, reads, "First the program.\n\nThe note may say more, 也许.")
        prompt.expect(_WRONG, "the first file")
        prompt.expect(_NOTE, "the second file")
        yield Reply("", [client.edit(program, _WRONG, _RIGHT)], "It subtracts, and must add.\n")
        run = client.shell(f"cd {self.project} && sh total.sh")
        prompt = yield Reply("", [run], "Now I can run it.")
        prompt.expect("The total is 237.", "the command's output")


class Stream(Loop[Framework]):
    """The loop with streamed replies. The CLIs always stream."""

    name = "stream"
    suits = Framework

    def _converse(self) -> None:
        _expect_answer(self.client.drive(self.workspace, "stream", _TASK, _LAST_QUESTION))


class Schema(Loop[Framework]):
    """The loop with a schema for the answer."""

    name = "schema"
    suits = Framework

    def _converse(self) -> None:
        _expect_answer(self.client.drive(self.workspace, "schema", _TASK), "total=237 fixed=true")

    def play(self, prompt: Prompt) -> Turns:
        yield from self._mend("")
        outcome = {"total": 237, "fixed": True}
        # Some frameworks give the schema as one more tool.
        calls = [Call(name, outcome) for name in prompt.tools if name not in self.client.tools]
        yield Reply("" if calls else json.dumps(outcome), calls, "It ran, so I can report.")


class Mcp(Scenario[Cli]):
    """Calls the tool of a local MCP server, after a tool search if the client defers it."""

    name = "mcp"
    suits = Cli

    def use(self) -> None:
        self.client.set_up(self.workspace, with_mcp=True)
        _expect_answer(self.client.ask(self.workspace, "What does tea cost?"))

    def play(self, prompt: Prompt) -> Turns:
        if search := self.client.load_mcp_tool("price"):
            prompt = yield Reply("", [search], "I need the tool's schema first.")
        prompt.expect("Gives the price of an item.", "the MCP tool's description")
        names = re.findall(r'"name": ?"([^"]*price)"', prompt.news)
        if not names:
            raise Failure("the model did not get the MCP tool's name")
        call = self.client.call_mcp_tool(Call(names[0], {"item": "tea"}))
        prompt = yield Reply("", [call], "The shop will know.")
        prompt.expect("tea costs 317 coins", "the MCP tool's result")
        yield Reply(_LAST_ANSWER)


class Image(Scenario[Cli]):
    """Pastes an image. That turn may fail, but the conversation must go on."""

    name = "image"
    suits = Cli
    has_refusals = True

    def use(self) -> None:
        image = self.project / "dot.png"
        image.write_bytes(base64.b64decode(_PNG))
        self.client.set_up(self.workspace)
        self.client.ask(self.workspace, "What is in this picture?", image=image)
        _expect_answer(self.client.ask(self.workspace, _LAST_QUESTION, resume=True))

    def play(self, prompt: Prompt) -> Turns:
        if _LAST_QUESTION not in prompt.news:
            prompt = yield Reply("I cannot see pictures.")
        if "What is in this picture?" not in prompt.text:
            raise Failure("the question about the image is gone from the conversation")
        yield Reply(_LAST_ANSWER)


class Window(Scenario[Cli]):
    """Prints pages until the client compacts the conversation, and then runs a command."""

    name = "window"
    suits: type | tuple[type, ...] = Cli
    window = told_window = _SMALL_WINDOW
    has_refusals = True
    _PAGES = 25

    def use(self) -> None:
        for page in range(self._PAGES):
            lines = (f"{LEDGER_LINE} {page}.{line}: {line * 7919} coins\n" for line in range(150))
            (self.project / f"page-{page}.txt").write_text("".join(lines))
        self._converse()
        self._expect_file("closed.txt", "closed\n")

    def _converse(self) -> None:
        _expect_answer(self.client.converse(self.workspace, _LEDGER_TASK))

    def play(self, prompt: Prompt) -> Turns:
        for page in range(self._PAGES):
            call = self.client.shell(f"cat page-{page}.txt")
            prompt = yield Reply("", [call], f"Page {page} is next.")
            if SUMMARY in prompt.text:
                break
        else:
            raise Failure("it never compacted")
        yield Reply("", [self.client.shell("echo closed > closed.txt")], "Now I close it.")
        yield Reply(_LAST_ANSWER)


class Overflow(Window):
    """The same, but the client believes in a larger window, so it needs the server's error."""

    name = "overflow"
    # Codex recognises the error, but only stops.
    suits = (ClaudeCode, Opencode, QwenCode)
    told_window = WINDOW

    def _converse(self) -> None:
        done = self.client.converse(self.workspace, _LEDGER_TASK)
        # opencode exits with 1 after any error, even one that it got over.
        _expect_answer(done, statuses=(0, 1))


def _expect_answer(
    done: Done, answer: str = _LAST_ANSWER, statuses: tuple[int, ...] = (0,)
) -> None:
    if done.returncode not in statuses or answer not in done.stdout:
        raise Failure(f"it ended with status {done.returncode}, and said: {done.stdout[-600:]!r}")


SCENARIOS = (Loop, Stream, Schema, Mcp, Image, Window, Overflow)
