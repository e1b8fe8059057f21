"""The part of a run that has only loopback: isolated.py STACK IMAGE FOLDER [OPTION...]"""

import shutil
import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import tokenizers

from devkit.clients.page import KEY, MODEL
from devkit.clients.recorder import SCRIPT_URL
from devkit.clients.selection import select
from devkit.clients.trial import Result, trial
from devkit.image import Image
from devkit.models import TINY_V4, tokenizer_file, write_model
from devkit.server import FORK, OVERLAY_ON, RC3_V4, Server, ServerExited, production_flags, serve
from devkit.stacks import RC3

_WORKER = ("--enforce-eager", "--worker-cls", "dsv4_twin.asking_worker.AskingWorker")


class V4Tokenizer:
    def __init__(self) -> None:
        self._tokenizer = tokenizers.Tokenizer.from_file(str(tokenizer_file()))

    def encode(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=False).ids)

    def decode(self, ids: Sequence[int]) -> str:
        return str(self._tokenizer.decode(ids, skip_special_tokens=False))


def main() -> int:
    stack, image, folder = map(Path, sys.argv[1:4])
    trials = select(sys.argv[4:]).trials
    tokenizer, failed = V4Tokenizer(), 0
    print(f"\n{stack.name:35}{Result.HEADINGS}", flush=True)
    for window in sorted({scenario.window for _, scenario in trials}, reverse=True):
        with _serving(Image(stack, image), window, folder) as server:
            for client, scenario in trials:
                if scenario.window == window:
                    place = folder / client.name.replace("/", "-") / scenario.name
                    result = trial(client, scenario, server.url, tokenizer, place)
                    print(f"{client.name:25}{scenario.name:10}{result}", flush=True)
                    failed += bool(result.faults)
                    if server.process.poll() is not None:
                        raise ServerExited(server.log.read_text())
    print(f"{len(trials) - failed} of {len(trials)} passed on {stack.name}")
    return int(failed > 0)


@contextmanager
def _serving(image: Image, window: int, folder: Path) -> Iterator[Server]:
    model = write_model(image.folder / "model", TINY_V4)
    flags = production_flags(image.stack.name)
    flags += ["--max_model_len", str(window), "--served-model-name", MODEL, "--api-key", KEY]
    variables = OVERLAY_ON | FORK | {"DSV4_TWIN_SCRIPT_URL": SCRIPT_URL}
    if image.stack.name == RC3:
        variables |= RC3_V4
    folder.mkdir(exist_ok=True)
    with serve(image, model, flags, _WORKER, ("serve",), **variables) as server:
        yield server
        shutil.copy(server.log, folder / f"server-{window}.log")


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        raise SystemExit(main())
    except ServerExited as log:
        raise SystemExit(f"\n{log}\nvllm serve has ended.") from None
    except KeyboardInterrupt:
        raise SystemExit(130) from None
