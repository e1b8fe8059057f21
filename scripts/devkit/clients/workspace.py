"""A throwaway home and project for one run of a client."""

import os
import subprocess
from dataclasses import dataclass, field
from pathlib import Path

from devkit.image import Command, ending

_COMMAND_SECONDS = 300


class Failure(Exception):
    """The client did not get through a scenario."""


@dataclass
class Workspace:
    folder: Path
    window: int
    # The client's whole environment. Nothing is inherited, so no real key or setting reaches it.
    variables: dict[str, str] = field(init=False)

    def __post_init__(self) -> None:
        for each in (self.home, self.project, self.folder / "tmp"):
            each.mkdir(parents=True)
        self.variables = {
            "HOME": str(self.home),
            "TMPDIR": str(self.folder / "tmp"),
            "PATH": os.defpath,
            "SHELL": "/bin/bash",
            "LANG": "C.UTF-8",
            "DO_NOT_TRACK": "1",
        }

    @property
    def home(self) -> Path:
        return self.folder / "home"

    @property
    def project(self) -> Path:
        return self.folder / "project"

    def write_in_home(self, name: str, text: str) -> Path:
        path = self.home / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        return path

    def run(self, command: Command, stdin: str = "") -> "subprocess.CompletedProcess[str]":
        """Runs a command in the project, and then ends all that it has left running."""
        given, log = self.folder / "stdin", self.folder / "client.log"
        given.write_text(stdin)
        with given.open() as source, log.open("a+") as output:
            start = output.tell()
            process = subprocess.Popen(
                command,
                cwd=self.project,
                env=self.variables | {"PWD": str(self.project)},
                stdin=source,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
            with ending(process):
                try:
                    status = process.wait(_COMMAND_SECONDS)
                except subprocess.TimeoutExpired:
                    raise Failure(f"it was still running after {_COMMAND_SECONDS} s") from None
            output.seek(start)
            return subprocess.CompletedProcess(command, status, output.read())
