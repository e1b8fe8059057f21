"""What the probes and the checks of each patch's effect add to a start, on an unknown build."""

import re
from collections.abc import Iterator
from pathlib import Path

from devkit.bench.figure import Figure
from devkit.image import Image, temporary_image
from devkit.models import TINY_V4, write_model
from devkit.server import OVERLAY_ON, PREFIX_CACHE, V4_FLAGS, mtp, serve
from devkit.twin import serve_on_twin, write_checkpoint
from dsv4_patch.overlay.discovery import discover
from dsv4_patch.overlay.lock import Lock, read_lock, write_lock

# The first has the most probes and checks of the KV cache.
_STACKS = ("0.20.2rc1", "0.35.0rc1")
_VERBOSE = OVERLAY_ON | {"VLLM_LOGGING_LEVEL": "DEBUG"}
# 0.35.0rc1 sets every logger back to this level. Earlier releases ignore the key.
_STAYS_VERBOSE = ("--additional-config", '{"runtime_config": {"ascend_log": {"level": "DEBUG"}}}')
_SIZES = ("--max-model-len", "9000", "--max-num-batched-tokens", "1024", "--block-size", "128")


def measure() -> Iterator[Figure]:
    for stack in _STACKS:
        with temporary_image(stack) as image:
            probed: Lock = {patch.name: [] for patch in discover() if patch.probe}
            write_lock(image.installed_lock, read_lock(image.installed_lock) | probed)
            seconds = _with_a_model(image, stack) | {"app": _with_a_tokenizer(image)["app"]}
        basis = ", ".join(f"the {moment} {each:.2f} s" for moment, each in seconds.items())
        yield Figure(f"probes and checks on {stack}", sum(seconds.values()), " s", 1, basis)


def _with_a_model(image: Image, stack: str) -> dict[str, float]:
    checkpoint = write_checkpoint(image, image.folder / "twin", "--official-keys-only")
    # The V2 runner's drafter is not on the twin.
    flags = (*_SIZES, *_STAYS_VERBOSE, "--enforce-eager", *(mtp(1) if stack == _STACKS[0] else ()))
    with serve_on_twin(image, checkpoint, flags, **_VERBOSE | PREFIX_CACHE) as twin:
        return _seconds_by_moment(twin.server.log)


def _with_a_tokenizer(image: Image) -> dict[str, float]:
    model = write_model(image.folder / "scripted", TINY_V4)
    with serve(image, model, (*_SIZES, *_STAYS_VERBOSE, *V4_FLAGS), **_VERBOSE) as server:
        return _seconds_by_moment(server.log)


def _seconds_by_moment(log: Path) -> dict[str, float]:
    found = re.findall(r"dsv4-patch tried the (\w+) in ([\d.]+) s", log.read_text())
    return {moment: float(seconds) for moment, seconds in found}
