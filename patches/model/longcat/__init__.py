"""Patches for LongCat-Flash and LongCat-Flash-Lite. None of them acts on another model."""

from dsv4_patch.models.longcat import FLASH, LITE
from dsv4_patch.patches._adapters.config import VllmConfig


def runs_lite(config: VllmConfig) -> bool:
    return LITE in config.model_config.architectures


def runs_longcat(config: VllmConfig) -> bool:
    return runs_lite(config) or FLASH in config.model_config.architectures
