"""What a checkpoint's folder holds, from its configs and its shards' headers."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from dsv4_patch.checkpoint import DESCRIPTION, names_v4
from dsv4_patch.checkpoint.shards import BadShard, read_header
from dsv4_patch.tools.doctor.finding import Finding, error

_NUMBERED = re.compile(r"(.*-)(\d{1,5})(-of-(\d{1,5})\.safetensors)")
_EXPERT = re.compile(r"layers\.\d+\.\w+\.experts\.\d+\.\w+\.weight$")
_DOWNLOAD = "download it again"
_MOST_NAMED = 5


class Format(NamedTuple):
    name: str
    # Bytes a weight, scales included.
    experts: float = 2
    dense: float = 2
    is_modelslim: bool = False
    is_low_precision_float: bool = False


FP8_AND_FP4 = Format("FP8 with FP4 experts", 0.5 + 1 / 32, 1, is_low_precision_float=True)
ALL_FP8 = Format("FP8 with FP8 experts", 1, 1, is_low_precision_float=True)
SOME_FP8 = FP8_AND_FP4._replace(name="FP8, with experts in FP4 or FP8 (nothing here says which)")
NVFP4 = FP8_AND_FP4._replace(name="NVFP4")


class Folder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.damage: list[Finding] = []
        self.config = self._json(path / "config.json")
        self.description = self._json(path / DESCRIPTION) if (path / DESCRIPTION).exists() else {}
        self.tensors: dict[str, Any] = {}
        indexes = sorted(path.glob("*.safetensors.index.json"))
        weight_map = self._json(indexes[0]).get("weight_map") if indexes else None
        self._index = weight_map if isinstance(weight_map, dict) else {}
        self.shards = self._expected_shards()
        self.shard_damage = list(self._read_shards())

    @property
    def is_v4(self) -> bool:
        architectures = self.config.get("architectures")
        return isinstance(architectures, list) and names_v4(architectures)

    @cached_property
    def names(self) -> set[str]:
        """Empty unless all are known."""
        if self._index:
            return {*self._index, *self.tensors}
        return set() if self.shard_damage else set(self.tensors)

    @cached_property
    def format(self) -> Format:
        if self.description:
            return self._modelslim()
        declared = self.config.get("quantization_config")
        text = json.dumps(declared).lower()
        if "nvfp4" in text:
            return NVFP4
        if re.search(r'fp[48]|e4m3|"type": "float"', text):
            stored = next(
                (t.get("dtype") for n, t in self.tensors.items() if _EXPERT.search(n)), ""
            )
            stored = stored or self.config.get("expert_dtype")
            # FP4 codes come two to an int8.
            by_type = {"fp8": ALL_FP8, "F8_E4M3": ALL_FP8, None: SOME_FP8}
            return by_type.get(stored and str(stored), FP8_AND_FP4)
        if isinstance(declared, dict):
            return Format(str(declared.get("quant_method")), 0.5 if '": 4' in text else 1, 1)
        return Format("unquantised")

    def _modelslim(self) -> Format:
        """By the tensors' own entries, as model_quant_type may say W8A8 of a W4A8 model."""
        entries = [(k, v) for k, v in self.description.items() if k.endswith(".weight")]
        kinds = Counter(str(kind) for name, kind in entries if _EXPERT.search(name))
        kinds = kinds or Counter(str(kind) for _, kind in entries if kind != "FLOAT")
        kind = max(kinds, key=kinds.__getitem__, default=self.description.get("model_quant_type"))
        experts = {"W4": 0.5, "W8": 1}.get(str(kind)[:2], 2)
        return Format(f"ModelSlim {kind}", experts, 1, True, "FP" in str(kind))

    def _json(self, path: Path) -> dict[str, Any]:
        try:
            document = json.loads(path.read_bytes())
            if isinstance(document, dict):
                return document
            cause = "is not a JSON object"
        except OSError as problem:
            cause = f"cannot be read: {problem.strerror}"
        except (ValueError, RecursionError) as problem:
            cause = f"is cut off, or is not JSON: {problem}"
        self.damage.append(error(f"{path} {cause}", _DOWNLOAD))
        return {}

    def _expected_shards(self) -> list[str]:
        if self._index:
            return sorted(set(map(str, self._index.values())))
        names = {each.name for each in self.path.glob("*.safetensors")}
        numbered = filter(None, map(_NUMBERED.fullmatch, names))
        for start, width, end, total in {(m[1], len(m[2]), m[3], int(m[4])) for m in numbered}:
            first = 0 if f"{start}{0:0{width}}{end}" in names else 1
            names.update(f"{start}{n:0{width}}{end}" for n in range(first, total + first))
        return sorted(names)

    def _read_shards(self) -> Iterator[Finding]:
        missing = {name for name in self.shards if not (self.path / name).exists()}
        if not self.shards:
            yield error(f"{self.path} has no .safetensors file", "download the weights")
        if missing:
            cause = f"{len(missing)} of {len(self.shards)} shards are missing: {some(missing)}"
            yield error(cause, "download them")
        read = set()
        for name in (each for each in self.shards if each not in missing):
            try:
                header = read_header(self.path / name)
                header.check_size()
                self.tensors |= header.tensors
                read.add(name)
            except BadShard as problem:
                yield error(f"{name} {problem}", _DOWNLOAD)
        lost = {
            n for n, shard in self._index.items() if n not in self.tensors and str(shard) in read
        }
        if lost:
            cause = f"the index lists tensors that their shards lack: {some(lost)}"
            yield error(cause, "download the index and the shards of one revision")


def some(names: set[str]) -> str:
    more = f", and {len(names) - _MOST_NAMED:,} more" if len(names) > _MOST_NAMED else ""
    return ", ".join(sorted(names)[:_MOST_NAMED]) + more
