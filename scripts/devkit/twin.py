"""Real numbers from the real worker on the twin, and the oracle that judges them."""

import json
import re
import urllib.request
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from random import Random
from tempfile import mkdtemp
from typing import Any, NamedTuple

from devkit.conversation import Conversation, conversation
from devkit.image import Image
from devkit.server import DIRECT, FORK, Server, serve
from devkit.stacks import oracle_python
from devkit.toolchain import kernel_toolchain

FP32 = {"DSV4_TWIN_FP32": "1"}
UNROUNDED = {"DSV4_TWIN_UNROUNDED": "1"}
# Graphs are captured from the model's own Python, which saves most of a server's start.
UNCOMPILED = {"DSV4_TWIN_UNCOMPILED": "1"}
# With this, a request may give `preempt_after` in `vllm_xargs`.
PREEMPTS = {"DSV4_TWIN_PREEMPTS": "1"}
# For fp32 logits whose standard deviation is 1. Rounding alone gives about 3e-6.
TOLERANCE = 5e-5
W8A8 = ("--quantization", "ascend")
_VOCABULARY = 512
# Of the twin's 1 GiB. In fp32 the caches take three times what they are given.
_CACHE_SHARE = ("--gpu-memory-utilization", "0.2")
_REAL_WORKER = ("--worker-extension-cls", "dsv4_twin.probe.Probe")


def write_checkpoint(image: Image, folder: Path, *options: str) -> Path:
    """Writes a tiny DeepSeek-V4, or a LongCat if the options have --longcat."""
    writer = "dsv4_twin.longcat.checkpoint" if "--longcat" in options else "dsv4_twin.checkpoint"
    rest = (each for each in options if each != "--longcat")
    done = image.run((image.python, "-m", writer, folder, *rest), **FORK)
    if done.returncode:
        raise RuntimeError(f"writing a checkpoint failed:\n{done.stderr}")
    return folder


def without_passes(*also_off: str) -> dict[str, Any]:
    """Keys for --additional-config that turn off the fusion passes whose ops V4 does not use."""
    passes = dict.fromkeys(("fuse_norm_quant", "fuse_qknorm_rope", *also_off), False)
    return {"ascend_compilation_config": passes}


def graph_mode(*also_off: str) -> tuple[str, ...]:
    """The production line's, less some fusion passes."""
    additional = {"multistream_overlap_shared_expert": True} | without_passes(*also_off)
    return (
        *("--compilation-config", '{"cudagraph_mode": "FULL_DECODE_ONLY"}'),
        *("--additional-config", json.dumps(additional)),
    )


def fused_kernels() -> dict[str, str]:
    """The variables of a server whose kernels are compiled for this machine."""
    toolchain = str(kernel_toolchain())
    return {"VLLM_ASCEND_DSV4_ENABLE": "fused-kernels", "DSV4_TWIN_TOOLCHAIN": toolchain}


def random_prompts(*lengths: int) -> list[list[int]]:
    return [Random(length).choices(range(2, _VOCABULARY), k=length) for length in lengths]


@dataclass(frozen=True)
class Run:
    folder: Path
    tokens: list[list[int]]
    # The probe's summary from each rank.
    ranks: list[dict[str, Any]]
    drafted: int
    accepted: int
    preempted: int
    hit_tokens: int

    def only(self, *indices: int) -> "Run":
        """Returns this run with only some of its requests."""
        folder = Path(mkdtemp(prefix="run-", dir=self.folder.parent))
        for rank in self.folder.glob("*.pt"):
            (folder / rank.name).symlink_to(rank)
        requests = list(json.loads((self.folder / "tokens.json").read_bytes()).items())
        (folder / "tokens.json").write_text(json.dumps(dict(requests[i] for i in indices)))
        return replace(self, folder=folder, tokens=[self.tokens[index] for index in indices])

    @property
    def steps(self) -> list[list[list[int]]]:
        """Lists each step's requests, as their first position and number of tokens."""
        # In a pipeline, only the last stage records them.
        return next((list(rank["steps"]) for rank in self.ranks if rank["steps"]), [])


@dataclass(frozen=True)
class Twin:
    server: Server
    checkpoint: Path
    # Under data parallelism, the one that is to answer.
    engine: int | None = None

    def generate(self, prompts: list[list[int]], new_tokens: int, **options: Any) -> Run:
        return self.generate_on({self.engine: prompts}, new_tokens, **options)

    def generate_on(
        self, prompts: Mapping[int | None, list[list[int]]], new_tokens: int, **options: Any
    ) -> Run:
        """Gives each data-parallel engine its own prompts, all at once."""

        def ask(engine: int | None) -> dict[str, list[int]]:
            reply = replace(self, engine=engine).complete(prompts[engine], new_tokens, **options)
            return {
                f"{reply['id']}-{each['index']}": prompts[engine][each["index"]] + each["token_ids"]
                for each in reply["choices"]
            }

        folder = Path(mkdtemp(prefix="run-", dir=self.server.log.parent))
        self.probe("record")
        before = self._counters()
        with ThreadPoolExecutor() as pool:
            by_request = dict(pair for each in pool.map(ask, prompts) for pair in each.items())
        tokens = list(by_request.values())
        (folder / "tokens.json").write_text(json.dumps(by_request))
        ranks = self.probe("save", folder)
        counts = (now - then for now, then in zip(self._counters(), before, strict=True))
        return Run(folder, tokens, ranks, *counts)

    def complete(self, prompts: list[list[int]], new_tokens: int, **options: Any) -> Any:
        body = {"prompt": prompts, "max_tokens": new_tokens, "temperature": 0, "ignore_eos": True}
        return self._post("/v1/completions", body | options | {"return_token_ids": True})

    def probe(self, method: str, *arguments: object) -> Any:
        body = {"method": method, "args": [str(each) for each in arguments]}
        return self._post("/collective_rpc", body)["results"]

    def _counters(self) -> list[int]:
        with DIRECT.open(f"{self.server.url}/metrics") as response:
            text = response.read().decode()
        names = (
            "spec_decode_num_draft_tokens",
            "spec_decode_num_accepted_tokens",
            "num_preemptions",
            "prefix_cache_hits",
        )
        return [
            int(sum(map(float, re.findall(rf"^vllm:{name}_total\S* (\S+)", text, re.MULTILINE))))
            for name in names
        ]

    def _post(self, path: str, body: dict[str, Any]) -> Any:
        headers = {"Content-Type": "application/json"}
        if self.engine is not None:
            headers["X-data-parallel-rank"] = str(self.engine)
        request = urllib.request.Request(self.server.url + path, json.dumps(body).encode(), headers)
        try:
            with DIRECT.open(request, timeout=900) as response:
                return json.load(response)
        except OSError as error:
            raise RuntimeError(f"{path}: {error}\n{self.server.log.read_text()[-9000:]}") from None


@contextmanager
def serve_on_twin(
    image: Image, checkpoint: Path, flags: Sequence[str], **variables: str
) -> Iterator[Twin]:
    dtype = ("--dtype", "float32") if FP32.items() <= variables.items() else ()
    variables |= {"VLLM_SERVER_DEV_MODE": "1", "VLLM_DISABLE_REQUEST_ID_RANDOMIZATION": "1"}
    # The checkpoints have no tokenizer.
    no_text = () if "--tokenizer" in flags else ("--skip-tokenizer-init",)
    flags = (*_CACHE_SHARE, *flags, *dtype, *no_text)
    with serve(image, checkpoint, flags, worker=_REAL_WORKER, **variables) as server:
        yield Twin(server, checkpoint)


class Error(NamedTuple):
    """Sums up each position's largest logit error. The logits' standard deviation is about 1."""

    worst: float
    median: float
    rows: int


class Oracle:
    def __init__(self, process: Conversation) -> None:
        self._process = process

    def logit_error(self, checkpoint: Path, run: Run) -> Error:
        return self.ask("logit_error", checkpoint, run.folder)

    def resumed_error(self, checkpoint: Path, run: Run) -> Error:
        return self.ask("resumed_error", checkpoint, run.folder)

    def draft_error(self, checkpoint: Path, run: Run) -> Error:
        return self.ask("draft_error", checkpoint, run.folder)

    def difference(self, run: Run, other: Run) -> Error:
        return self.ask("difference", run.folder, other.folder)

    def resumed_difference(self, run: Run, cold: Run) -> Error:
        return self.ask("resumed_difference", run.folder, cold.folder)

    def ask(self, question: str, *folders: Path) -> Error:
        return Error(**self._process.ask([question, *folders]))


@contextmanager
def start_oracle(image: Image) -> Iterator[Oracle]:
    quiet = {"HF_HUB_DISABLE_PROGRESS_BARS": "1", "TRANSFORMERS_VERBOSITY": "error"}
    command = (oracle_python(), "-m", "dsv4_twin.oracle")
    with conversation(image, command, image.folder / "oracle.log", **quiet) as process:
        yield Oracle(process)
