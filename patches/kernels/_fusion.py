"""Chooses the kernels for a loaded model, and puts them in place."""

from functools import partial

import torch

from dsv4_patch.checkpoint import swiglu_limit
from dsv4_patch.kernels import switched
from dsv4_patch.kernels.trial import KernelChoice
from dsv4_patch.patches._adapters.attention import AttentionOps
from dsv4_patch.patches._adapters.decoder import all_modules, merges_streams
from dsv4_patch.patches._adapters.experts import clamping_shared_activation
from dsv4_patch.patches._adapters.runner import V1ModelRunner
from dsv4_patch.patches.kernels._attention import AttentionFusion
from dsv4_patch.patches.kernels._choice import choose_kernels
from dsv4_patch.patches.kernels._edits import FusionEdits
from dsv4_patch.patches.kernels._stock_chains import StockChains

_ops = torch.ops.dsv4_patch


class Fusion:
    """The kernels of one release. A release with other ops or more kernels has a subclass."""

    attention_ops = AttentionOps()

    def __init__(self, edits: FusionEdits) -> None:
        self._edits = edits
        self.stock_chains = StockChains(self.attention_ops).by_kernel()

    def apply(self, runner: V1ModelRunner) -> None:
        choice = choose_kernels(runner, self.stock_chains, self.attention_ops.is_paged)
        switched.configure(choice, self.stock_chains)
        if choice:
            AttentionFusion(choice, self.attention_ops).install(runner, self._edits)
            self.fuse_layers(runner, choice)

    def fuse_layers(self, runner: V1ModelRunner, choice: KernelChoice) -> None:
        """Fuses the chains outside attention, which torch.compile traces."""
        limit = swiglu_limit(runner.model_config.hf_text_config)
        for module in all_modules(runner):
            if "hc_head" in choice and merges_streams(module):
                module.dsv4_hc_head = _ops.hc_head_or_stock
            activation = clamping_shared_activation(module)
            if "clamped_swiglu" in choice and limit and activation is not None:
                swiglu = partial(_ops.clamped_swiglu_or_stock, limit=limit)
                self._edits.swiglu.replace(activation, swiglu)
