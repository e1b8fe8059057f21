"""What the hook costs a process, and how long `status` takes."""

import subprocess
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import median

from devkit.bench.figure import Figure
from devkit.image import Image, temporary_image
from devkit.server import OVERLAY_ON, RC3_V4
from devkit.stacks import RC3


def measure() -> Iterator[Figure]:
    with temporary_image(RC3) as image:
        off, on = _off_and_on(image, [image.python, "-c", "pass"], runs=200)
        basis = f"{on * 1e3:.1f} ms against {off * 1e3:.1f} ms, {on / off:.2f}x"
        yield Figure("a Python without vllm starts later by", (on - off) * 1e3, " ms", 5, basis)

        imports = "import vllm.entrypoints.openai.api_server"
        off, on = _off_and_on(image, [image.python, "-c", imports], runs=5)
        basis = f"{on:.2f} s against {off:.2f} s"
        yield Figure("importing the API server", on / off, "x", 1.1, basis)

        off, on = _off_and_on(image, [image.command, "status"], runs=9)
        basis = f"{on:.2f} s with the variable, {off:.2f} s without"
        yield Figure("dsv4-patch status", max(off, on), " s", 2, basis)


def _off_and_on(image: Image, command: Sequence[str | Path], runs: int) -> tuple[float, float]:
    """Medians of alternating runs, so that both see the same noise."""

    def seconds(**variables: str) -> float:
        environment = image.environment(**RC3_V4, **variables)
        started = time.perf_counter()
        subprocess.run(command, env=environment, cwd=image.folder, check=True, capture_output=True)
        return time.perf_counter() - started

    off, on = zip(*((seconds(), seconds(**OVERLAY_ON)) for _ in range(runs)), strict=True)
    return median(off), median(on)
