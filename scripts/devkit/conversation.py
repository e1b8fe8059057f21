"""Talks to a Python in an image that answers each line of JSON with another."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO

from devkit.image import Command, Image, Streams, ending


class NoAnswer(Exception):
    """The process has ended. The message is the end of its log."""


@dataclass(frozen=True)
class Conversation:
    questions: TextIO
    answers: TextIO
    log: Path

    def ask(self, question: object) -> Any:
        print(json.dumps(question, default=str), file=self.questions, flush=True)
        if not (answer := self.answers.readline()):
            raise NoAnswer(self.log.read_text()[-6000:])
        return json.loads(answer)


@contextmanager
def conversation(
    image: Image, command: Command, log: Path, **variables: str
) -> Iterator[Conversation]:
    (their_input, questions), (answers, their_output) = os.pipe(), os.pipe()
    with open(their_input) as stdin, open(their_output, "w") as stdout, log.open("w") as stderr:
        process = image.launch(command, Streams(stdin, stdout, stderr), **variables)
    with ending(process), open(questions, "w") as asking, open(answers) as hearing:
        yield Conversation(asking, hearing, log)
