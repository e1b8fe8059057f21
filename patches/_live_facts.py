"""The facts of a launch that is starting, from vllm's own arguments and config."""

import os
from collections.abc import Mapping
from dataclasses import is_dataclass
from functools import cache, cached_property
from typing import Any

from dsv4_patch.checkpoint.config import valid_keys
from dsv4_patch.checkpoint.reader import Checkpoint
from dsv4_patch.launch.facts import LaunchFacts
from dsv4_patch.launch.options import Options
from dsv4_patch.launch.release import InstalledRelease
from dsv4_patch.overlay.process import current_overlay
from dsv4_patch.patches._adapters.config import (
    VllmConfig,
    expert_formats_of,
    returns_routed_experts,
    uses_v2_runner,
)
from dsv4_patch.patches._checkpoint import hub_download


class EngineOptions(Options):
    """The options in vllm's EngineArgs, whose fields are named after their flags."""

    def __init__(self, fields: Mapping[str, Any]) -> None:
        self.fields = fields
        self.environment = os.environ

    @classmethod
    def of(cls, arguments: object) -> "EngineOptions":
        """Copies the JSON flags, which vllm and the patches edit while the config is built."""
        fields = vars(arguments).items()
        return cls({name: dict(each) if isinstance(each, dict) else each for name, each in fields})

    @property
    def model(self) -> str:
        return str(self.fields["model"])

    def document(self, flag: str) -> Any:
        value = self._flag(flag)
        return vars(value) if is_dataclass(value) else value

    def _flag(self, flag: str) -> Any:
        return self.fields.get(flag.removeprefix("--").replace("-", "_"))


class ArgumentFacts(LaunchFacts):
    """What is known before vllm has built its config."""

    options: EngineOptions

    def __init__(self, options: EngineOptions) -> None:
        download = hub_download(options.get("--revision"))
        checkpoint = Checkpoint(options.model, download, options.get("--hf-config-path"))
        super().__init__(options, _installed_release(), current_overlay(), checkpoint)
        # The architectures, once vllm has read the config.
        self.found_by_vllm: list[str] = []

    @property
    def architectures(self) -> list[str]:
        return self.found_by_vllm or super().architectures

    @property
    def card(self) -> str:
        from vllm_ascend.utils import get_ascend_device_type

        return str(get_ascend_device_type().name).removeprefix("_")

    @property
    def vllm_config(self) -> object:
        raise NotImplementedError("a rule that needs vllm's config must have Stage.CONFIG")


class ConfigFacts(ArgumentFacts):
    """The arguments, with vllm's decisions in place of whatever it has filled in or changed."""

    def __init__(self, options: EngineOptions, config: VllmConfig) -> None:
        decided = {
            "enable_chunked_prefill": config.scheduler_config.enable_chunked_prefill,
            "enable_prefix_caching": config.cache_config.enable_prefix_caching,
            "enable_return_routed_experts": returns_routed_experts(config),
            "kv_transfer_config": config.kv_transfer_config,
            "max_model_len": config.model_config.max_model_len,
            "max_num_batched_tokens": config.scheduler_config.max_num_batched_tokens,
            "scheduler_cls": config.scheduler_config.scheduler_cls,
            "speculative_config": config.speculative_config,
        }
        # Offloading is in effect only if vllm has set up a connector for it.
        if config.kv_transfer_config is None:
            decided["kv_offloading_size"] = None
        super().__init__(EngineOptions({**options.fields, **decided}))
        self.found_by_vllm = config.model_config.architectures
        self._config = config

    @property
    def vllm_config(self) -> VllmConfig:
        return self._config

    @cached_property
    def config(self) -> dict[str, Any]:
        return valid_keys(vars(self._config.model_config.hf_config))

    @property
    def expert_formats(self) -> set[str]:
        return expert_formats_of(self._config)

    @property
    def block_size(self) -> int:
        return self._config.cache_config.block_size

    @property
    def has_balance_scheduling(self) -> bool:
        from vllm_ascend.patch.platform.patch_balance_schedule import _balance_scheduling_enabled

        return bool(_balance_scheduling_enabled(self._config))

    @property
    def asks_for_v2_runner(self) -> bool:
        return uses_v2_runner(self._config)


@cache
def _installed_release() -> InstalledRelease:
    return InstalledRelease(current_overlay().upstream)
