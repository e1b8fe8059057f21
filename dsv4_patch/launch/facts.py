"""What the rules may ask about one launch."""

from abc import ABC, abstractmethod
from contextlib import suppress
from functools import cached_property
from typing import Any

from dsv4_patch.checkpoint.config import DEFAULTS, names_v4, valid_keys
from dsv4_patch.checkpoint.number_format import FLOAT, expert_formats
from dsv4_patch.checkpoint.reader import Checkpoint
from dsv4_patch.launch.options import (
    ADDITIONAL_CONFIG,
    KV_TRANSFER_CONFIG,
    SPECULATIVE_CONFIG,
    Options,
    Unresolved,
)
from dsv4_patch.launch.release import InstalledRelease
from dsv4_patch.launch.traits import Trait
from dsv4_patch.overlay.overlay import Overlay

# Some features have a key in --additional-config and also variables, of which the newest is first.
FEATURE_VARIABLES = {
    "enable_flashcomm1": ("VLLM_ASCEND_ENABLE_FLASHCOMM1", "VLLM_ASCEND_ENABLE_FLASHCOMM"),
    "enable_fused_mc2": ("VLLM_ASCEND_ENABLE_FUSED_MC2",),
    "enable_balance_scheduling": ("VLLM_ASCEND_BALANCE_SCHEDULING",),
    "enable_mlapo": ("VLLM_ASCEND_ENABLE_MLAPO",),
    "weight_nz_mode": ("VLLM_ASCEND_ENABLE_NZ",),
}
FALSE_WORDS = ("false", "0", "no", "off", "")


class LaunchFacts(ABC):
    """One launch on one install.

    Each fact is worked out from the options as the installed release would do it, and raises
    Unresolved if it depends on an unknown value. Once vllm has built its config, a subclass
    replaces such predictions with what vllm decided.
    """

    def __init__(
        self,
        options: Options,
        release: InstalledRelease,
        overlay: Overlay,
        checkpoint: Checkpoint,
    ) -> None:
        self.options = options
        self.release = release
        self.overlay = overlay
        self.checkpoint = checkpoint

    @property
    @abstractmethod
    def card(self) -> str | None:
        """The family of the card, such as A2, A3 or A5. None if it is unknown."""

    @property
    @abstractmethod
    def vllm_config(self) -> object:
        """What to pass to a patch's `affects`."""

    def is_patched(self, name: str) -> bool:
        """Whether there is a patch of this name, and it is on."""
        return any(each.name == name and self.overlay.fits(each) for each in self.overlay.patches)

    # The model

    @cached_property
    def config(self) -> dict[str, Any]:
        """config.json with --hf-overrides, without mistyped values. Empty if it is unknown."""
        if not self.checkpoint.config:
            return {}
        overrides = None
        with suppress(Unresolved):
            overrides = self.options.document("--hf-overrides")
        return valid_keys(
            self.checkpoint.config | (overrides if isinstance(overrides, dict) else {})
        )

    @property
    def architectures(self) -> list[str]:
        return list(self.config.get("architectures", ()))

    @property
    def is_v4(self) -> bool | None:
        """Whether the model is V4. None if nothing says which model it is."""
        return names_v4(self.architectures)

    @property
    def has_swiglu_limit(self) -> bool:
        return bool(self.config.get("swiglu_limit", DEFAULTS["swiglu_limit"]))

    @property
    def expert_formats(self) -> set[str]:
        """ModelSlim's names for the formats of the routed experts. Empty if they are unknown."""
        if not self.config:
            return set()
        if not self.checkpoint.description:
            return set() if self.config.get("quantization_config") else {FLOAT}
        return expert_formats(self.checkpoint.description, with_drafter=self.is_speculative)

    # vllm-ascend's features

    def additional(self, key: str) -> Any:
        """The value of a key in --additional-config, whether or not this release reads it."""
        value = self.options.get(f"{ADDITIONAL_CONFIG}.{key}")
        if isinstance(value, str) and self.release.validates_keys:
            return value.lower() not in FALSE_WORDS
        return value

    def feature(self, key: str) -> Any:
        """The value that this release would use for a feature, from its key or its variable."""
        for place in (f"scheduler_config.{key}", key):
            value = self.additional(place)
            if value is not None and self.release.reads_key(place.partition(".")[0]):
                return value
        for name in FEATURE_VARIABLES.get(key, ()):
            value = self.options.get(name, "0")
            if value.lower() not in FALSE_WORDS and self.release.reads_variables(name):
                return int(value) if value.isdecimal() else True
        return False

    # Parallelism

    def parallel_size(self, kind: str) -> int:
        """Returns a parallel size.

        `kind` is tensor, data, pipeline, prefill-context or decode-context.
        """
        flag = f"--{kind}-parallel-size"
        if (size := self.options.number(flag, 1)) < 1:
            raise Unresolved(flag)
        return size

    @property
    def expert_ranks(self) -> int:
        """The number of ranks that share the routed experts."""
        tensor, data, context = map(self.parallel_size, ("tensor", "data", "prefill-context"))
        return tensor * data * context

    @property
    def is_expert_parallel(self) -> bool:
        return bool(self.options.get("--enable-expert-parallel"))

    @property
    def has_flashcomm(self) -> bool:
        return bool(self.feature("enable_flashcomm1")) or (
            self.release.has(Trait.SHARED_EXPERT_DP_SETS_FLASHCOMM)
            and bool(self.feature("enable_shared_expert_dp"))
            and self.is_expert_parallel
            and self.parallel_size("tensor") > 1
        )

    # Speculative decoding

    @property
    def is_speculative(self) -> bool:
        return any(map(self.options.is_given, (SPECULATIVE_CONFIG, "--spec-method")))

    @property
    def speculative_tokens(self) -> int:
        shorthand = self.options.number("--spec-tokens", 0)
        return self.options.number(f"{SPECULATIVE_CONFIG}.num_speculative_tokens", shorthand)

    @property
    def speculative_method(self) -> str:
        """The method, with vllm's old names for MTP replaced by `mtp`. Empty if there is none."""
        method = str(self._speculative("method") or "")
        return "mtp" if method.endswith("mtp") else method

    @property
    def own_drafter(self) -> str | None:
        """`mtp` or `dspark`, if that drafter is to be loaded from the target's own checkpoint."""
        method, model = self.speculative_method, self.options.model or ""
        if method not in ("mtp", "dspark") or self._speculative("model") not in (None, model):
            return None
        # vllm may turn `mtp` into `dspark` because of the folder's name.
        may_change = method == "mtp" and "dspark" in model.lower()
        return None if may_change and self.release.has(Trait.DSPARK) else method

    def _speculative(self, key: str) -> Any:
        return self.options.get(f"{SPECULATIVE_CONFIG}.{key}") or self.options.get(f"--spec-{key}")

    # The engine

    @property
    def kv_role(self) -> Any:
        return self.options.get(f"{KV_TRANSFER_CONFIG}.kv_role")

    @property
    def block_size(self) -> int:
        """The block size that vllm-ascend chooses for V4."""
        if not self.release.has(Trait.SEVERAL_BLOCK_SIZES):
            return 128
        given = self.options.number("--block-size", 32 if self.release.has(Trait.V1_RUNNER) else 64)
        return given if given in (32, 64, 128) else 32

    @property
    def has_balance_scheduling(self) -> bool:
        return bool(self.feature("enable_balance_scheduling"))

    @property
    def asks_for_v2_runner(self) -> bool:
        return bool(self.options.number("VLLM_USE_V2_MODEL_RUNNER", 0))
