"""V4's attention (`vllm_ascend.attention.dsa_v1`), up to 0.26.0rc1."""

from __future__ import annotations

from typing import TYPE_CHECKING, Protocol

from dsv4_patch.patches._adapters.runner import ModelRunner

if TYPE_CHECKING:
    from types import ModuleType

    from torch import Tensor


class RMSNorm(Protocol):
    weight: Tensor
    # Only some quantised checkpoints have one.
    bias: Tensor | None
    variance_epsilon: float

    def __call__(self, x: Tensor) -> Tensor: ...


class AttentionImpl(Protocol):
    """vllm-ascend's `AscendDSAImpl`, which computes one layer's attention."""

    kv_norm: RMSNorm


class AttentionMetadata(Protocol):
    num_actual_tokens: int
    # RoPE's cosines and sines for the step's tokens, by the layer's name.
    cos: dict[str, Tensor]
    sin: dict[str, Tensor]


# 0.13.0rc3 gives a layer one metadata object. Later releases give it one for each of its KV caches,
# and read the RoPE angles from the first. A profiling run may give none.
LayerMetadata = AttentionMetadata | list[AttentionMetadata] | None


def first_metadata(metadata: LayerMetadata) -> AttentionMetadata | None:
    return metadata[0] if isinstance(metadata, list) else metadata


def with_first_metadata(metadata: LayerMetadata, first: AttentionMetadata) -> LayerMetadata:
    return [first, *metadata[1:]] if isinstance(metadata, list) else first


def attention_impls(runner: ModelRunner) -> set[AttentionImpl]:
    """Returns each layer's attention. Context parallelism has another class, which is left out."""
    from vllm_ascend.attention.dsa_v1 import AscendDSAImpl

    layers = runner.compilation_config.static_forward_context.values()
    impls = (getattr(layer, "impl", None) for layer in layers)
    return {impl for impl in impls if impl and type(impl) is AscendDSAImpl}


class AttentionOps:
    """How attention calls its small ops, from 0.20.2rc1 on. A subclass describes 0.13.0rc3."""

    # A KV cache slot is a block and an offset, and not one flat index.
    is_paged = True
    # In prefill, attention reads the new KV entries back from the cache.
    stores_kv_before_prefill = True

    def q_norm_module(self) -> ModuleType:
        """Returns the module through which attention calls `triton_q_rms`.

        From 0.21.0rc1 on, that is the one of the device's ops.
        """
        from vllm_ascend.attention import dsa_v1
        from vllm_ascend.device import device_op

        has_moved = hasattr(device_op.BaseDeviceAdaptor, "apply_dsa_q_rms")
        module: ModuleType = device_op if has_moved else dsa_v1
        return module

    def scatter(self, cache: Tensor, slots: Tensor, entries: Tensor) -> None:
        """Writes each entry to its slot."""
        import torch

        entries = entries.view(len(entries), 1, -1)
        torch.ops._C_ascend.npu_scatter_nd_update_v2(cache, slots, entries)

    def hadamard_argument(self, matrix: Tensor) -> object:
        """Returns the Hadamard matrix in the form that `rotate_activation` takes."""
        return matrix

    def hadamard_matrix(self, argument: Tensor) -> Tensor:
        """Reverses `hadamard_argument`."""
        return argument
