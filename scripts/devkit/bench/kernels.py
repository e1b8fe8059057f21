"""Counts a decode step of V4-Flash's layer pattern on the twin. On an NPU it times each kernel."""

import json
import subprocess
import sys
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from devkit.bench.figure import Figure
from devkit.cache import with_our_packages
from devkit.image import temporary_image
from devkit.models import FLASH_CACHES
from devkit.server import FORK, OVERLAY_ON, RC3_V4
from devkit.stacks import RC3
from devkit.twin import W8A8, fused_kernels, random_prompts, serve_on_twin, write_checkpoint

_SEQUENCES = 4
_PATTERN = {key: FLASH_CACHES[key] for key in ("num_hidden_layers", "compress_ratios")}
_FLAGS = (
    *(*W8A8, "--enforce-eager", "--max-model-len", "256", "--max-num-seqs", str(_SEQUENCES)),
    *("--max-num-batched-tokens", "256", "--gpu-memory-utilization", "0.95"),
)


def as_json() -> dict[str, Any]:
    return _timed() if _has_an_npu() else _counted()


def figures(results: dict[str, Any]) -> Iterator[Figure]:
    for name, verdict in results.get("kernels", {}).items():
        yield Figure(f"{name} is used", bool(verdict["most_tokens"]), "", None, verdict["reason"])
    if "stock" in results:
        for what, target in (("launches", 0.7), ("bytes", None)):
            ours, stocks = results["overlay"][what], results["stock"][what]
            basis = f"{ours:,} against {stocks:,}; counted, not timed"
            yield Figure(f"{what} in a decode step", ours / stocks, "x", target, basis)


def measure() -> Iterator[Figure]:
    return figures(as_json())


def _counted() -> dict[str, Any]:
    servers = {"stock": {"VLLM_ASCEND_DSV4_SKIP": "all"}, "overlay": fused_kernels()}
    counts = {}
    with temporary_image(RC3) as image:
        config = json.dumps(_PATTERN | {"num_hash_layers": 3, "n_hash_layers": 3})
        model = write_checkpoint(image, image.folder / "model", "--w8a8", "--config", config)
        for name, variables in servers.items():
            variables = OVERLAY_ON | RC3_V4 | FORK | variables
            with serve_on_twin(image, model, _FLAGS, **variables) as twin:
                twin.probe("count_launches")
                run = twin.generate(random_prompts(*range(9, 9 + _SEQUENCES)), 5)
                steps = zip(run.steps, twin.probe("launches")[0]["steps"], strict=True)
            step = next(step for spans, step in steps if [n for _, n in spans] == [1] * _SEQUENCES)
            counts[name] = {what: sum(by_op.values()) for what, by_op in step.items()}
    return counts


def _has_an_npu() -> bool:
    return bool(find_spec("torch_npu")) and Path("/dev/davinci_manager").exists()


def _timed() -> dict[str, Any]:
    program = (sys.executable, "-m", "devkit.kernel_times")
    printed = subprocess.check_output(program, env=with_our_packages(), text=True)
    return {"kernels": json.loads(printed.splitlines()[-1])}
