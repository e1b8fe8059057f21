"""Runs scenarios of the row-ledger soak in an image. tests/twin/dsv4_twin/soak/ has the rest."""

import json
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import mkdtemp
from types import SimpleNamespace
from typing import Any

from devkit.image import Image
from devkit.models import FLASH_CACHES, FLASH_DSPARK
from devkit.server import FORK


@dataclass(frozen=True)
class Soak:
    process: "subprocess.Popen[str]"
    folder: Path

    def run(self, flags: Sequence[str], traffic: str, **scenario: Any) -> SimpleNamespace:
        """Returns a `Report`'s fields."""
        assert self.process.stdout
        model = self.folder / ("july" if any("dspark" in flag for flag in flags) else "april")
        flags = ["--model", str(model), "--max-num-batched-tokens", "8192", *flags]
        scenario |= {"flags": flags, "traffic": traffic}
        print(json.dumps(scenario), file=self.process.stdin, flush=True)
        if not (answer := self.process.stdout.readline()):
            raise RuntimeError(self.log[-4000:])
        return SimpleNamespace(**json.loads(answer))

    @property
    def log(self) -> str:
        return (self.folder / "log").read_text()


@contextmanager
def start_soak(image: Image, **variables: str) -> Iterator[Soak]:
    folder = Path(mkdtemp(prefix="soak-", dir=image.folder))
    for name, config in (("april", FLASH_CACHES), ("july", FLASH_CACHES | FLASH_DSPARK)):
        (folder / name).mkdir()
        (folder / name / "config.json").write_text(json.dumps(config))
    with (
        (folder / "log").open("w") as log,
        subprocess.Popen(
            [image.python, "-m", "dsv4_twin.soak"],
            env=image.environment(**FORK, **variables),
            cwd=folder,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            text=True,
        ) as process,
    ):
        yield Soak(process, folder)
