"""Wraps the first op of each chain in attention, so that a kernel can replace the chain.

All of this runs inside a custom op, which torch.compile does not trace.
"""

from collections.abc import Callable
from copy import copy
from functools import partial
from typing import Any

from torch import Tensor
from vllm_ascend.attention import dsa_v1

from dsv4_patch.kernels import attention_chains as chains
from dsv4_patch.kernels.deferred import Deferred
from dsv4_patch.kernels.trial import KernelChoice
from dsv4_patch.patches._adapters.attention import (
    AttentionOps,
    LayerMetadata,
    RMSNorm,
    attention_impls,
    first_metadata,
    with_first_metadata,
)
from dsv4_patch.patches._adapters.runner import ModelRunner
from dsv4_patch.patches.kernels._edits import FusionEdits


class AttentionFusion:
    """Puts the kernels into one model's attention.

    Each wrapper here gets upstream's function first, and calls it if the kernel is not used.
    """

    def __init__(self, choice: KernelChoice, ops: AttentionOps) -> None:
        self._choice, self._ops = choice, ops
        # The module's functions also serve attention for context parallelism, which is not fused.
        self._is_in_a_fused_layer = False
        self._is_in_prefill = False
        # RoPE's cosines and sines, kept until the kernel that applies them is launched.
        self._output_angles: tuple[Tensor, Tensor] | None = None
        self._query_angles: tuple[Tensor, Tensor] | None = None

    def install(self, runner: ModelRunner, edits: FusionEdits) -> None:
        edits.q_norm.wrap(self._ops.q_norm_module(), self._q_norm)
        edits.hadamard.wrap(dsa_v1, self._hadamard)
        edits.hadamard_matmul.wrap(dsa_v1, self._hadamard_matmul)
        edits.hadamard_scale.wrap(dsa_v1, _scale_unless_deferred)
        for impl in attention_impls(runner):
            edits.forward.wrap(impl, self._forward)
            edits.prefill.wrap(impl, partial(self._attend, True))
            edits.decode.wrap(impl, partial(self._attend, False))
            edits.select.wrap(impl, self._select)
            edits.overlapped_select.wrap(impl, self._select)
            if impl.kv_norm.bias is None:
                edits.kv_norm.wrap(impl, self._kv_norm)

    def _forward(
        self,
        forward: Callable[..., Tensor],
        name: str,
        x: Tensor,
        cache: object,
        metadata: LayerMetadata,
        *args: Any,
    ) -> Tensor:
        first = first_metadata(metadata)
        if first is not None and self._choice.takes("output_unrope", first.num_actual_tokens):
            self._output_angles = first.cos[name], first.sin[name]
            # The kernel undoes RoPE as it copies the output, so upstream must not undo it again.
            first = copy(first)
            first.sin = {name: chains.skip_rope(self._output_angles[1])}
            metadata = with_first_metadata(metadata, first)
        self._is_in_a_fused_layer = True
        try:
            return forward(name, x, cache, metadata, *args)
        finally:
            self._is_in_a_fused_layer, self._output_angles = False, None

    def _attend(
        self, is_prefill: bool, attend: Callable[..., Tensor], *args: Any
    ) -> Tensor | Deferred:
        self._is_in_prefill = is_prefill
        attended = attend(*args)
        if self._output_angles is None:
            return attended
        return chains.output_unrope(attended, *self._output_angles)

    def _q_norm(self, norm: Callable[..., Tensor], q: Tensor, epsilon: float) -> Tensor | Deferred:
        if self._is_in_a_fused_layer and self._choice.takes("q_norm_rope", len(q)):
            return chains.q_norm_rope(q, epsilon)
        return norm(q, epsilon)

    def _kv_norm(self, norm: RMSNorm, kv: Tensor) -> Tensor | Deferred:
        # The kernel writes only to the cache, so nothing else may need its result.
        is_only_stored = self._ops.stores_kv_before_prefill or not self._is_in_prefill
        if is_only_stored and self._choice.takes("kv_norm_rope_scatter", len(kv)):
            return chains.kv_norm_rope_scatter(kv, norm.weight, norm.variance_epsilon)
        return norm(kv)

    def _select(self, select: Callable[..., Any], *, cos: Tensor, **kwargs: Any) -> Any:
        if self._choice.takes("indexer_query", len(kwargs["x"])):
            cos = chains.skip_rope(cos, self._keep_query_angles)
        return select(cos=cos, **kwargs)

    def _keep_query_angles(self, cos: Tensor, sin: Tensor) -> None:
        self._query_angles = cos, sin

    def _hadamard(
        self, transform: Callable[..., Tensor], x: Tensor, hadamard: object
    ) -> Tensor | Deferred:
        """Handles the indexer's keys, and its queries, whose RoPE has just been skipped."""
        matrix = self._ops.hadamard_matrix(hadamard)
        if self._query_angles:
            return self._indexer_query(x, self._query_angles, matrix)
        is_keys = self._is_in_a_fused_layer and x[0].numel() == len(matrix)
        if is_keys and self._choice.takes("indexer_keys", len(x)):
            return chains.indexer_keys(x, matrix)
        return transform(x, hadamard)

    def _hadamard_matmul(self, matmul: Callable[..., Any], q: Tensor, matrix: Tensor) -> Any:
        """Defers the first of the two steps in which upstream transforms queries on two streams."""
        if self._query_angles:
            return self._indexer_query(q, self._query_angles, matrix), None, None
        return matmul(q, matrix)

    def _indexer_query(self, q: Tensor, angles: tuple[Tensor, Tensor], matrix: Tensor) -> Deferred:
        self._query_angles = None
        return chains.indexer_query(q, *angles, matrix)


def _scale_unless_deferred(
    stock: Callable[..., Tensor], q: Tensor | Deferred, *args: Any, **kwargs: Any
) -> Tensor | Deferred:
    return q if isinstance(q, Deferred) else stock(q, *args, **kwargs)
