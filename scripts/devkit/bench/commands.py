"""What `doctor` and `profile` take on inputs of the largest real sizes."""

import json
import struct
import subprocess
import time
from collections.abc import Iterator
from itertools import count, islice, product
from pathlib import Path

from devkit.bench.figure import Figure
from devkit.image import Image, temporary_image
from devkit.models import PRO_SIZES
from devkit.server import OVERLAY_ON, V4_FLAGS
from devkit.stacks import RC3

_PEAK = (
    "import re, sys; from dsv4_patch.tools.cli import main; status = main(sys.argv[1:]); "
    "print(re.search(r'VmHWM:\\s*(\\d+)', open('/proc/self/status').read())[1]); sys.exit(status)"
)
_LEVEL_1 = ("Name,Type,Start Time(us),Duration(us),Input Shapes", 42)
_LEVEL_0 = ("Name,Type,Start Time(us),Duration(us),Wait Time(us)", 3)


def doctor() -> Iterator[Figure]:
    for stack in (RC3, "0.35.0rc1"):
        with temporary_image(stack) as image:
            tensors = _write_pro(model := image.folder / "pro")
            line = ("VLLM_STALE=1", "vllm", "serve", str(model), "-tp", "16", *V4_FLAGS)
            seconds, _ = _run(image, 1, "doctor", "--", *line)
            basis = f"all three areas, with the headers of {tensors:,} tensors"
            yield Figure(f"dsv4-patch doctor on {stack}", seconds, " s", 5, basis)


def profile() -> Iterator[Figure]:
    with temporary_image(RC3) as image:
        for level, (heads, counters) in enumerate((_LEVEL_0, _LEVEL_1)):
            rows = _write_details(path := image.folder / "kernel_details.csv", heads, counters)
            seconds, megabytes = _run(image, 0, "profile", str(path))
            what = f"1 GB of Level{level} kernel details"
            yield Figure(f"{what} takes", seconds, " s", 30, f"{rows:,} rows")
            yield Figure(f"{what} peaks at", megabytes, " MB", 200, "resident memory")


def _run(image: Image, status: int, *words: str) -> tuple[float, float]:
    began = time.perf_counter()
    done = subprocess.run(
        [image.python, "-c", _PEAK, *words],
        env=image.environment(**OVERLAY_ON),
        cwd=image.folder,
        capture_output=True,
        text=True,
    )
    if done.returncode != status or "Traceback" in done.stderr:
        raise SystemExit(done.stdout + done.stderr)
    return time.perf_counter() - began, int(done.stdout.split()[-1]) * 1024 / 1e6


def _write_pro(folder: Path) -> int:
    """V4-Pro's routed experts in W4A8, with a byte for each tensor."""
    folder.mkdir()
    index: dict[str, str] = {}
    parts = ("weight", "weight_scale", "weight_offset", "scale_bias")
    for layer in range(PRO_SIZES["num_hidden_layers"]):
        each = product(range(PRO_SIZES["n_routed_experts"]), "123", parts)
        names = [f"layers.{layer}.ffn.experts.{e}.w{w}.{part}" for e, w, part in each]
        shapes = ({"dtype": "I8", "shape": [1], "data_offsets": [n, n + 1]} for n in count())
        header = json.dumps(dict(zip(names, shapes, strict=False))).encode()
        shard = folder / f"{layer}.safetensors"
        shard.write_bytes(struct.pack("<Q", len(header)) + header + bytes(len(names)))
        index |= dict.fromkeys(names, shard.name)
    files = {
        "config.json": PRO_SIZES,
        "model.safetensors.index.json": {"weight_map": index},
        "quant_model_description.json": dict.fromkeys(index, "W4A8_DYNAMIC"),
    }
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content, indent=2))
    return len(index)


def _write_details(path: Path, heads: str, counters: int) -> int:
    """Each communication row has a name of its own, as in a real profile."""
    has_shapes, tail = "Shapes" in heads, ",12.345" * counters

    def row(n: int) -> str:
        kind = ("SparseAttnSharedkv", "QuantBatchMatmulV3", f"Op{n % 97}x")[n % 3]
        name = f"aclnn{kind}_{kind}" if n % 10 else f"hcom_allReduce__868_{n}_1"
        kind = "N/A" if not has_shapes else kind if n % 10 else "hcom_allReduce_"
        fifth = f'"""{n % 4093 + 1},8,512;9,128,1,512;;;;{n % 16 + 1},64"""' if has_shapes else "0"
        return f"{name},{kind},{1736405443881410 + n}.320\t,{n % 911}.5,{fifth}{tail}\n"

    rows, numbers = 0, count()
    with path.open("w") as file:
        file.write(heads + "".join(f",counter{n}" for n in range(counters)) + "\n")
        while file.tell() < 1e9:
            file.writelines(map(row, islice(numbers, 10_000)))
            rows += 10_000
    return rows
