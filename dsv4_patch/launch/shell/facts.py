"""The facts of a launch that is only written down, and has not started."""

import re
from collections.abc import Callable
from functools import cached_property
from types import SimpleNamespace
from typing import NoReturn, TypeVar

from dsv4_patch.checkpoint import V4_ARCHITECTURE, Checkpoint
from dsv4_patch.launch.facts import LaunchFacts
from dsv4_patch.launch.options import KV_TRANSFER_CONFIG, Unresolved
from dsv4_patch.launch.release import InstalledRelease
from dsv4_patch.launch.shell.serve_command import Launch
from dsv4_patch.overlay.overlay import Overlay

Value = TypeVar("Value")

_V4_NAME = re.compile(r"(?i)(deepseek|ds).?v4(?!\.?1)")
# A launch whose checkpoint is not here is taken to be of this model.
_ASSUMED_CONFIG = {"architectures": [V4_ARCHITECTURE], "compress_ratios": ()}


class ScriptFacts(LaunchFacts):
    options: Launch

    def __init__(
        self,
        options: Launch,
        release: InstalledRelease,
        overlay: Overlay,
        checkpoint: Checkpoint,
        card: str | None,
    ) -> None:
        super().__init__(options, release, overlay, checkpoint)
        self._card = card

    @property
    def card(self) -> str | None:
        return self._card

    @cached_property
    def is_v4(self) -> bool | None:
        """Whether the model is V4.

        Without a config.json, a name in the command may still say that the model is V4.
        """
        if self.config:
            return super().is_v4
        values = (value for each in self.options.flags.values() for value in each)
        return True if _V4_NAME.search(" ".join((*self.options.positionals, *values))) else None

    @cached_property
    def vllm_config(self) -> object:
        """The fields of vllm's config that the patches' `affects` read."""

        def text(setting: str) -> str:
            return _unless_unknown(lambda: str(self.options.get(setting, "")), "unknown")

        def size(kind: str) -> int:
            return _unless_unknown(lambda: self.parallel_size(kind), 2)

        speculative = _Fields(method=_unless_unknown(lambda: self.speculative_method, ""))
        transfer = _Fields(kv_connector=text(f"{KV_TRANSFER_CONFIG}.kv_connector"))
        keys = self.config or _ASSUMED_CONFIG
        return _Fields(
            model_config=_Fields(
                architectures=keys.get("architectures", []),
                hf_text_config=SimpleNamespace(**keys),
                tokenizer_mode=text("--tokenizer-mode"),
            ),
            structured_outputs_config=_Fields(reasoning_parser=text("--reasoning-parser")),
            speculative_config=speculative if self.is_speculative else None,
            cache_config=_Fields(enable_prefix_caching=text("--enable-prefix-caching") != "False"),
            kv_transfer_config=transfer if self.options.is_given(KV_TRANSFER_CONFIG) else None,
            parallel_config=_Fields(
                data_parallel_size=size("data"),
                tensor_parallel_size=size("tensor"),
                pipeline_parallel_size=size("pipeline"),
            ),
        )


class _Fields(SimpleNamespace):
    def __getattr__(self, name: str) -> NoReturn:
        # An AttributeError would let `getattr(config, name, None)` hide that the field is missing.
        raise NotImplementedError(f"a patch reads {name}, so add it to ScriptFacts.vllm_config")


def _unless_unknown(read: Callable[[], Value], assumed: Value) -> Value:
    try:
        return read()
    except Unresolved:
        return assumed
