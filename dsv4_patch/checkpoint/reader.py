"""The one reader of a checkpoint's files."""

import json
import os
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

from dsv4_patch.checkpoint.config import CONFIG_FILE
from dsv4_patch.checkpoint.errors import BadFile
from dsv4_patch.checkpoint.number_format import NumberFormat, declared_format, modelslim_format
from dsv4_patch.checkpoint.shards import Shards, read_shards

# ModelSlim writes the format of each tensor to this file.
DESCRIPTION_FILE = "quant_model_description.json"
# QuaRot's rotation matrix is usually here.
ROTATION_FILE = "optional/quarot.safetensors"

# Takes a model's name on a hub and a file's name. Returns None if there is no such file.
Download = Callable[[str, str], bytes | None]


class Checkpoint:
    """A checkpoint in a folder or on a hub. Each file is read when it is first needed.

    A damaged file counts as empty, and is listed in `json_errors` or `shards.errors`. From a hub,
    only small files are fetched: such a checkpoint has no known tensors and no description.
    """

    def __init__(
        self,
        location: str | Path,
        download: Download | None = None,
        config_location: str | Path | None = None,
    ) -> None:
        """`config_location` is for vllm's --hf-config-path."""
        self.location = str(location)
        self.folder = Path(location) if os.path.isdir(location) else None
        self._download = download
        self._config_source = Checkpoint(config_location, download) if config_location else self
        self._json_errors: list[BadFile] = []

    def file(self, name: str) -> bytes | None:
        """The file's content, or None if it cannot be read."""
        try:
            return self._read(name)
        except OSError:
            return None

    @cached_property
    def config(self) -> dict[str, Any]:
        """config.json as it is. Pass it through `valid_keys` before computing with its values."""
        return self._json(CONFIG_FILE, self._config_source)

    @cached_property
    def description(self) -> dict[str, Any]:
        """ModelSlim's description, which is empty for any other checkpoint."""
        is_there = self.folder and (self.folder / DESCRIPTION_FILE).exists()
        return self._json(DESCRIPTION_FILE, self) if is_there else {}

    @cached_property
    def index(self) -> dict[str, str]:
        """Each tensor's shard, if the checkpoint has an index."""
        files = sorted(self.folder.glob("*.safetensors.index.json")) if self.folder else []
        shards = self._json(files[0].name, self).get("weight_map") if files else None
        return {k: str(v) for k, v in shards.items()} if isinstance(shards, dict) else {}

    @property
    def json_errors(self) -> list[BadFile]:
        """What is wrong with the config, the description and the index."""
        _ = self.config, self.description, self.index
        return self._json_errors

    @cached_property
    def shards(self) -> Shards:
        return read_shards(self.folder, self.index) if self.folder else Shards([], {}, [])

    @cached_property
    def tensor_names(self) -> set[str]:
        """The names of all tensors. It is empty if some are unknown."""
        if self.shards.errors and not self.index:
            return set()
        return {*self.index, *self.shards.tensors}

    @cached_property
    def number_format(self) -> NumberFormat:
        if self.description:
            return modelslim_format(self.description)
        return declared_format(self.config, self.shards.tensors)

    @property
    def declared_rotation_file(self) -> str | None:
        """The file in which the description says that QuaRot's matrix is."""
        value: Any = self.description
        for key in ("optional", "quarot", "rotation_map", "global_rotation"):
            value = value.get(key) if isinstance(value, dict) else None
        return value if isinstance(value, str) else None

    @property
    def is_rotated(self) -> bool:
        """Whether QuaRot has rotated the weights."""
        has_file = self.folder is not None and (self.folder / ROTATION_FILE).exists()
        return has_file or self.declared_rotation_file is not None

    def _read(self, name: str) -> bytes:
        if self.folder:
            return (self.folder / name).read_bytes()
        if self._download and (content := self._download(self.location, name)) is not None:
            return content
        raise FileNotFoundError(0, "there is no such folder, and no hub has the file")

    def _json(self, name: str, source: "Checkpoint") -> dict[str, Any]:
        try:
            document = json.loads(source._read(name))
            if isinstance(document, dict):
                return document
            problem = "is not a JSON object"
        except OSError as error:
            problem = f"cannot be read: {error.strerror}"
        except (ValueError, RecursionError) as error:
            problem = f"is cut off, or is not JSON: {error}"
        self._json_errors.append(BadFile(Path(source.location, name), problem))
        return {}
