"""Adapts `fused-kernels` to vllm-ascend 0.13.0rc3. Discovery imports this package."""

from __future__ import annotations

from typing import TYPE_CHECKING

from dsv4_patch.overlay.releases import RC3_MARKER
from dsv4_patch.patches.kernels.fused_kernels import EDITS, SPECIAL_RELEASES, patch

if TYPE_CHECKING:
    from dsv4_patch.patches.kernels._fusion import Fusion

_HC_PRE = patch.edits_instances("DeepseekV2DecoderLayer", "hc_pre")
_NORM = patch.edits_instances("RMSNorm", "_forward_method")


def _make_fusion() -> Fusion:
    from dsv4_patch.patches.kernels.rc3._fusion import Rc3Fusion

    return Rc3Fusion(EDITS, _HC_PRE, _NORM)


SPECIAL_RELEASES[RC3_MARKER] = _make_fusion
