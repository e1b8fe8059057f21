"""Reads a checkpoint: its config, index, tensor headers, number format, drafter and revision."""

from dsv4_patch.checkpoint.config import DEFAULTS, V4_ARCHITECTURE, names_v4, swiglu_limit
from dsv4_patch.checkpoint.drafter import MTP_COPIES, dspark_copies
from dsv4_patch.checkpoint.reader import Checkpoint

__all__ = [
    "DEFAULTS",
    "MTP_COPIES",
    "V4_ARCHITECTURE",
    "Checkpoint",
    "dspark_copies",
    "names_v4",
    "swiglu_limit",
]
