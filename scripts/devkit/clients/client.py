"""What the scenarios need from a client."""

import subprocess
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path

from devkit.clients.reply import Call
from devkit.clients.workspace import Workspace

Done = subprocess.CompletedProcess[str]


class Client(ABC):
    name: str
    # Its heading in docs/clients.md.
    title: str
    # With their versions, the client itself first.
    packages: Sequence[str]
    # A tool that it lists in the conversation, and not when it asks for a title or the like.
    main_tool: str
    # How it is known to rewrite its history. Any other loss of tokens fails the run.
    rewrites: Sequence[str] = ()

    @abstractmethod
    def install(self) -> Path:
        """Returns its program. Only the first call needs the network."""

    @abstractmethod
    def read(self, path: Path) -> Call: ...

    @abstractmethod
    def edit(self, path: Path, old: str, new: str) -> Call:
        """Replaces one whole line."""

    @abstractmethod
    def shell(self, command: str) -> Call: ...

    @abstractmethod
    def converse(self, workspace: Workspace, *questions: str) -> Done:
        """Asks the questions in one conversation. The output ends with the last answer."""
