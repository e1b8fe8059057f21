"""What the programs here share: with_NAME.py PROVIDER whole|stream|schema QUESTION...

`settings` is the framework's block of code in docs/clients.md.
"""

import subprocess
import sys
from pathlib import Path

import settings
from pydantic import BaseModel

PROVIDER, MODE, *QUESTIONS = sys.argv[1:]
MODEL = getattr(settings, PROVIDER)
INSTRUCTIONS = "You mend programs."


def read(path: str) -> str:
    """Reads a file."""
    return Path(path).read_text()


def edit(path: str, old: str, new: str) -> str:
    """Replaces text in a file."""
    Path(path).write_text(read(path).replace(old, new))
    return "Edited."


def run(command: str, seconds: float) -> str:
    """Runs a shell command, for at most so many seconds."""
    return subprocess.check_output(command, shell=True, text=True, timeout=seconds)


TOOLS = [read, edit, run]


class Outcome(BaseModel):
    total: int
    fixed: bool

    def __str__(self):
        return f"total={self.total} fixed={str(self.fixed).lower()}"
