"""The agent frameworks. A program in tests/clients/ gives each the same three tools."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from devkit.cache import REPO
from devkit.clients.client import Client, Done
from devkit.clients.install import from_npm, from_pypi, node_folder
from devkit.clients.page import settings
from devkit.clients.reply import Call
from devkit.clients.workspace import Workspace

_PROGRAMS = REPO / "tests" / "clients"
_PACKAGES = {
    "ai-sdk": (
        "ai@7.1.21",
        "@ai-sdk/openai@4.0.145",
        "@ai-sdk/anthropic@4.0.129",
        "@ai-sdk/deepseek@3.0.94",
        "@ai-sdk/openai-compatible@3.0.105",
        "zod@4.6.7",
    ),
    "openai-agents": ("openai-agents==0.30.0",),
    # The day in devkit.tools pins the providers.
    "langchain": (
        "langchain==1.7.1",
        "langchain-openai",
        "langchain-anthropic",
        "langchain-deepseek",
    ),
    "pydantic-ai": ("pydantic-ai-slim[openai,anthropic]==2.85.0",),
    "litellm": ("litellm==1.115.1",),
}
_NO_TELEMETRY = {
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "LANGSMITH_TRACING": "false",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
}


@dataclass
class Framework(Client):
    """One framework with one of its providers."""

    title: str
    # The name that the framework's settings in docs/clients.md define for this provider.
    provider: str
    rewrites: Sequence[str] = ()

    main_tool = "run"
    tools = ("read", "edit", "run")

    def __post_init__(self) -> None:
        self.library = self.title.lower().replace(" ", "-")
        self.name = f"{self.library}/{self.provider}"
        self.packages = _PACKAGES[self.library]

    def install(self) -> Path:
        return from_pypi(self.library, *self.packages)

    def converse(self, workspace: Workspace, *questions: str) -> Done:
        return self.drive(workspace, "whole", *questions)

    def drive(self, workspace: Workspace, mode: str, *questions: str) -> Done:
        workspace.variables |= _NO_TELEMETRY
        return workspace.run([*self._program(workspace), self.provider, mode, *questions])

    def _program(self, workspace: Workspace) -> list[Path]:
        workspace.write_in_home("settings.py", settings(self.title))
        workspace.variables["PYTHONPATH"] = str(workspace.home)
        return [self.install(), _PROGRAMS / f"with_{self.library.replace('-', '_')}.py"]

    def read(self, path: Path) -> Call:
        return Call("read", {"path": path.name})

    def edit(self, path: Path, old: str, new: str) -> Call:
        return Call("edit", {"path": path.name, "old": old, "new": new})

    def shell(self, command: str) -> Call:
        return Call("run", {"command": command, "seconds": 60.0})


class AiSdk(Framework):
    def install(self) -> Path:
        return from_npm(self.library, *self.packages)

    def _program(self, workspace: Workspace) -> list[Path]:
        # Node looks for packages beside the program.
        (workspace.home / "node_modules").symlink_to(self.install())
        workspace.write_in_home("settings.mjs", settings(self.title))
        program = (_PROGRAMS / "with_ai_sdk.mjs").read_text()
        return [node_folder() / "node", workspace.write_in_home("agent.mjs", program)]


_WRITES_NUMBERS_AGAIN = ("changes arguments",)
FRAMEWORKS = (
    AiSdk("AI SDK", "chat", _WRITES_NUMBERS_AGAIN),
    AiSdk("AI SDK", "deepseek", _WRITES_NUMBERS_AGAIN),
    AiSdk("AI SDK", "messages", _WRITES_NUMBERS_AGAIN),
    AiSdk("AI SDK", "responses", _WRITES_NUMBERS_AGAIN),
    Framework("openai-agents", "chat"),
    Framework("openai-agents", "responses"),
    Framework("LangChain", "chat", ("drops reasoning",)),
    Framework("LangChain", "deepseek", ("drops reasoning",)),
    Framework("LangChain", "messages"),
    Framework("LangChain", "responses"),
    Framework("pydantic-ai", "chat"),
    Framework("pydantic-ai", "messages"),
    Framework("pydantic-ai", "responses"),
    Framework("LiteLLM", "chat"),
    Framework("LiteLLM", "messages"),
)
