"""Runs scenarios of the soak in an image. tests/twin/dsv4_twin/soak/ has the rest."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import mkdtemp
from types import SimpleNamespace
from typing import Any

from devkit.conversation import Conversation, conversation
from devkit.image import Image
from devkit.models import FLASH_CACHES, FLASH_DSPARK
from devkit.server import FORK


@dataclass(frozen=True)
class Soak:
    engine: Conversation
    folder: Path

    def run(self, flags: Sequence[str], traffic: str, **scenario: Any) -> SimpleNamespace:
        """Returns a `Report`'s fields."""
        model = self.folder / ("july" if any("dspark" in flag for flag in flags) else "april")
        flags = ["--model", str(model), "--max-num-batched-tokens", "8192", *flags]
        return SimpleNamespace(**self.engine.ask(scenario | {"flags": flags, "traffic": traffic}))

    @property
    def log(self) -> str:
        return self.engine.log.read_text()


@contextmanager
def start_soak(image: Image, **variables: str) -> Iterator[Soak]:
    folder = Path(mkdtemp(prefix="soak-", dir=image.folder))
    for name, config in (("april", FLASH_CACHES), ("july", FLASH_CACHES | FLASH_DSPARK)):
        (folder / name).mkdir()
        (folder / name / "config.json").write_text(json.dumps(config))
    command = (image.python, "-m", "dsv4_twin.soak")
    with conversation(image, command, folder / "log", **FORK, **variables) as engine:
        yield Soak(engine, folder)
