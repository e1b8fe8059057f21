"""A launch on this install: what its settings come to, given what this release reads."""

import re
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from dsv4_patch.launch.shell.serve_command import Launch
from dsv4_patch.launch.shell.unknown import Unresolved
from dsv4_patch.overlay.overlay import Overlay
from dsv4_patch.overlay.releases import RC3_MARKER
from dsv4_patch.tools.doctor.folder import Folder
from dsv4_patch.tools.doctor.soc import Soc
from dsv4_patch.tools.doctor.vocabulary import Vocabulary

EXTRA = "--additional-config"
DRAFTS = "--speculative-config"
GRAPH_MODE = "--compilation-config.cudagraph_mode"
PLATFORM = ("vllm_ascend.platform", "vllm_ascend.utils", "vllm_ascend.ascend_config")
RUNNER = "vllm_ascend.worker.model_runner_v1"
# A feature's key in --additional-config, and the variables that have switched it.
FEATURES = {
    "enable_flashcomm1": ("VLLM_ASCEND_ENABLE_FLASHCOMM1", "VLLM_ASCEND_ENABLE_FLASHCOMM"),
    "enable_fused_mc2": ("VLLM_ASCEND_ENABLE_FUSED_MC2",),
    "enable_balance_scheduling": ("VLLM_ASCEND_BALANCE_SCHEDULING",),
    "enable_mlapo": ("VLLM_ASCEND_ENABLE_MLAPO",),
    "weight_nz_mode": ("VLLM_ASCEND_ENABLE_NZ",),
}
FALSE_WORDS = ("false", "0", "no", "off", "")


@dataclass
class Server:
    launch: Launch
    source: Vocabulary
    overlay: Overlay
    soc: Soc | None
    folder: Folder | None
    card_gib: float | None = None

    @cached_property
    def config(self) -> dict[str, Any]:
        """Empty if the checkpoint is not here."""
        if not self.folder or not self.folder.config:
            return {}
        try:
            return self.folder.config | dict(self.launch.document("--hf-overrides") or {})
        except (Unresolved, TypeError, ValueError):
            return self.folder.config

    @cached_property
    def is_v4(self) -> bool | None:
        """None if nothing says."""
        if self.folder and self.folder.config:
            return self.folder.is_v4
        values = (value for each in self.launch.flags.values() for value in each)
        words = " ".join((*self.launch.positionals, *values))
        return True if re.search(r"(?i)(deepseek|ds).?v4(?!\.?1)", words) else None

    @property
    def is_rc3(self) -> bool:
        return self.source.has(RC3_MARKER)

    def is_patched(self, name: str) -> bool:
        return self.overlay.fits(self.overlay.named(name))

    def feature(self, key: str) -> Any:
        """The value that this release would go by, or False."""
        places = [f"{EXTRA}.scheduler_config.{key}"] * ("scheduler_config" in self.source.keys)
        for place in (*places, *[f"{EXTRA}.{key}"] * (key in self.source.keys)):
            if (value := self.launch.get(place)) is not None:
                is_coerced = self.source.validates_keys and isinstance(value, str)
                return value.lower() not in FALSE_WORDS if is_coerced else value
        for name in FEATURES.get(key, ()):
            value = self.launch.get(name, "0")
            if value.lower() not in FALSE_WORDS and self.source.reads_variables(name):
                return int(value) if value.isdecimal() else True
        return False

    def size(self, kind: str) -> int:
        """`tensor`, `data`, `pipeline`, `prefill-context` or `decode-context`."""
        if (size := self.launch.number(f"--{kind}-parallel-size", 1)) < 1:
            raise Unresolved(kind)
        return size

    @property
    def expert_ranks(self) -> int:
        return self.size("tensor") * self.size("data") * self.size("prefill-context")

    @property
    def is_expert_parallel(self) -> bool:
        return bool(self.launch.get("--enable-expert-parallel"))

    @property
    def has_flashcomm(self) -> bool:
        follows = self.source.says("enable_shared_expert_dp=True", *PLATFORM)
        is_implied = follows and self.feature("enable_shared_expert_dp") and self.is_expert_parallel
        return bool(self.feature("enable_flashcomm1") or (is_implied and self.size("tensor") > 1))

    @property
    def drafts(self) -> int:
        return self.launch.number(
            f"{DRAFTS}.num_speculative_tokens", self.launch.number("--spec-tokens", 0)
        )

    @property
    def draft_method(self) -> Any:
        return self.launch.get(f"{DRAFTS}.method", self.launch.get("--spec-method"))

    @property
    def kv_role(self) -> Any:
        return self.launch.get("--kv-transfer-config.kv_role")

    @property
    def block_size(self) -> int:
        """As vllm-ascend settles it for V4."""
        if not self.source.says("32, 64 or 128", *PLATFORM):
            return 128
        given = self.launch.number("--block-size", 32 if self.source.has(RUNNER) else 64)
        return given if given in (32, 64, 128) else 32

    @property
    def decodes_in_full_graphs(self) -> bool:
        if self.launch.get("--enforce-eager") or self.launch.number("--optimization-level", 2) < 2:
            return False
        mode = str(self.launch.get(GRAPH_MODE, "FULL_AND_PIECEWISE")).upper()
        is_downgraded = self.source.says("== CUDAGraphMode.FULL_AND_PIECEWISE", *PLATFORM)
        return mode.startswith("FULL") and not (mode == "FULL_AND_PIECEWISE" and is_downgraded)
