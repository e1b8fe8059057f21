"""Runs `doctor` on a stack's source, and writes checkpoints that have only headers."""

import json
import struct
from functools import cache
from math import prod

from devkit.models import FLASH_SIZES
from devkit.stacks import stack_sources
from dsv4_patch.launch.shell.interpreter import Script
from dsv4_patch.overlay.source import Upstream
from dsv4_patch.tools.doctor.diagnosis import Doctor, Question

EXPORTS = "export VLLM_ASCEND_APPLY_DSV4_PATCH=1\n"
EXPERT, GATE = "layers.0.ffn.experts.0.w1.weight", "layers.0.ffn.gate.weight"
MTP = ("mtp.0.e_proj.weight", "mtp.0.head.weight", "mtp.0.emb.tok_emb.weight")
DSPARK = ("mtp.2.markov_head.markov_w1.weight",)
SHARDS = ("model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors")


def write_shard(path, dtypes, shape=(4, 4)):
    size = prod(shape)
    tensors = {
        name: {"dtype": dtype, "shape": shape, "data_offsets": [n * size, (n + 1) * size]}
        for n, (name, dtype) in enumerate(dtypes.items())
    }
    header = json.dumps(tensors | {"__metadata__": {"format": "pt"}}).encode()
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(header)) + header)
        file.truncate(file.tell() + size * len(dtypes))


def write_headers(
    folder, config=FLASH_SIZES, kind="W8A8_DYNAMIC", drafter=MTP, dtypes=None, **described
):
    """`kind` is the experts' format in ModelSlim's description. With None, there is none."""
    target = {EXPERT: "I8" if kind else "BF16", GATE: "BF16"} | (dtypes or {})
    write_shard(folder / SHARDS[0], target)
    write_shard(folder / SHARDS[1], dict.fromkeys(drafter, "BF16"))
    (folder / "config.json").write_text(json.dumps(config))
    if kind:
        entries = {"model_quant_type": "W8A8_DYNAMIC", EXPERT: kind, GATE: "FLOAT"} | described
        (folder / "quant_model_description.json").write_text(json.dumps(entries))
    return folder


@cache
def doctor_for(stack):
    """One doctor serves all tests of a stack, as it keeps what it has read of the source."""
    return Doctor(Upstream(stack_sources(stack) if stack else {}))


def findings(stack, script=None, model=None, area="launch", soc=None, card_gib=None):
    question = Question(Script.read(script, {}) if script else None, [area], model, soc, card_gib)
    return [result.finding for result in doctor_for(stack).diagnose(question)]


def said(found, level):
    return "\n".join(f"{each.cause}; {each.fix}" for each in found if each.level == level)
