"""What lossless MTP costs in graph mode, counted on the twin: 16 sequences and one draft."""

from collections.abc import Iterator
from typing import NamedTuple

from devkit.bench.figure import Figure
from devkit.image import temporary_image
from devkit.server import FORK, OVERLAY_ON, RC3_V4, mtp
from devkit.stacks import RC3
from devkit.twin import FP32, Run, graph_mode, random_prompts, serve_on_twin, write_checkpoint

_SEQUENCES = 16
# In the tiny model: two for each of its ratio-4 layers, and one for its ratio-128 layer.
_COMPRESSORS = 5
_FLAGS = (
    *("--gpu-memory-utilization", "0.5"),
    *("--max-model-len", "1024", "--max-num-seqs", str(_SEQUENCES)),
    *("--max-num-batched-tokens", "2048", "--async-scheduling", *mtp(1), *graph_mode()),
)


class _Cost(NamedTuple):
    steps: int
    outside_a_graph: float
    at_a_boundary: float
    launches: float


def measure() -> Iterator[Figure]:
    costs = []
    with temporary_image(RC3) as image:
        checkpoint = write_checkpoint(image, image.folder / "model")
        for skipped in ("lossless-drafts", ""):
            variables = {
                **RC3_V4,
                **OVERLAY_ON,
                **FP32,
                **FORK,
                "VLLM_ASCEND_DSV4_SKIP": skipped,
            }
            with serve_on_twin(image, checkpoint, _FLAGS, **variables) as twin:
                costs.append(_cost(twin.generate(random_prompts(*range(5, 133, 8)), 256)))
    lossy, lossless = costs
    yield Figure(
        "decode steps that the repair takes out of their graph",
        lossless.outside_a_graph - lossy.outside_a_graph,
        "%",
        4,
        f"of {lossless.steps}; cutting drafts short would take {lossless.at_a_boundary:.0f}%",
    )
    yield Figure(
        "the target's launches in a decode step",
        lossless.launches / lossy.launches,
        "x",
        1.04,
        f"{lossless.launches:.1f} against {lossy.launches:.1f} without the repair",
    )


def _cost(run: Run) -> _Cost:
    decodes = [step for step in run.steps if all(tokens <= 2 for _, tokens in step)]
    events = run.ranks[0]["events"]
    at_a_boundary = sum(any(start % 128 == 126 for start, _ in step) for step in decodes)
    repairs = run.ranks[0]["launches"]["compressor"] - _COMPRESSORS * len(run.steps)
    return _Cost(
        len(decodes),
        100 * (1 - events["graph replays"] / len(decodes)),
        100 * at_a_boundary / len(decodes),
        (events["graph launches"] + repairs) / events["graph replays"],
    )
