"""Fuses the chains inside attention. The first op of each returns a `Deferred`, and the last one
launches the kernel, on whichever stream upstream has chosen for it.

All of this runs inside a custom op, where torch.compile does not look.
"""

from collections.abc import Callable
from copy import copy
from functools import partial
from typing import Any

import torch
from vllm_ascend.attention import dsa_v1

from dsv4_patch.patches.kernels._deferred import Deferred, expect, is_called
from dsv4_patch.patches.kernels._stock_chains import IS_PAGED, q_norm_module
from dsv4_patch.patches.kernels._trial import Choice

_ROPE, _SCATTER, _QUANTISE = "inplace_partial_rotary_mul", "scatter_nd_update", "npu_dynamic_quant"
_ops = torch.ops.dsv4_patch


class AttentionWiring:
    def __init__(self, choice: Choice) -> None:
        self._choice = choice
        # Where upstream now is. Its attention for context parallelism is not wired.
        self._is_in_a_wired_layer = self._is_in_prefill = False
        self._output_angles: tuple[Any, Any] | None = None
        self._query_angles: tuple[Any, Any] | None = None

    def wire(self, runner: Any) -> None:
        if not self._choice:
            return
        _around(q_norm_module(), "triton_q_rms", self._q_norm)
        _around(dsa_v1, "rotate_activation", self._spread)
        _around(dsa_v1, "hadamard_linear", self._spread_in_two_steps)
        _around(dsa_v1, "hadamard_scale", _scale_unless_deferred)
        layers = runner.compilation_config.static_forward_context.values()
        for impl in {getattr(layer, "impl", None) for layer in layers}:
            if type(impl) is dsa_v1.AscendDSAImpl:
                self._wire_layer(impl)

    def _wire_layer(self, impl: Any) -> None:
        _around(impl, "forward", self._forward)
        _around(impl, "_forward_prefill", partial(self._attend, True))
        _around(impl, "_forward_decode", partial(self._attend, False))
        _around(impl, "indexer_select_qli", self._select)
        _around(impl, "cv_indexer_select_qli", self._select)
        if impl.kv_norm.bias is None:
            _around(impl, "kv_norm", self._kv_norm)

    def _forward(
        self, forward: Callable[..., Any], name: str, x: Any, cache: Any, metadata: Any, *rest: Any
    ) -> Any:
        first = metadata[0] if isinstance(metadata, list) else metadata
        if first is not None and self._choice.takes("output_unrope", first.num_actual_tokens):
            self._output_angles = first.cos[name], first.sin[name]
            # The kernel will have turned the output by the time that upstream asks for it.
            first = copy(first)
            first.sin = {
                name: Deferred(self._output_angles[1], lambda op, *_, **__: expect(op, _ROPE))
            }
            metadata = [first, *metadata[1:]] if isinstance(metadata, list) else first
        self._is_in_a_wired_layer = True
        try:
            return forward(name, x, cache, metadata, *rest)
        finally:
            self._is_in_a_wired_layer, self._output_angles = False, None

    def _attend(self, is_prefill: bool, attend: Callable[..., Any], *args: Any) -> Any:
        self._is_in_prefill = is_prefill
        attended = attend(*args)
        if self._output_angles is None:
            return attended
        cos, sin = self._output_angles

        def copy_and_turn(op: Any, output: Any, rows: slice, attended: Any) -> None:
            expect(op, "__setitem__")
            _ops.output_unrope(attended, cos[rows], sin[rows], output[rows])

        return Deferred(attended, copy_and_turn)

    def _q_norm(self, norm: Callable[..., Any], q: Any, epsilon: float) -> Any:
        if not (self._is_in_a_wired_layer and self._choice.takes("q_norm_rope", len(q))):
            return norm(q, epsilon)

        def turn_or_attend(op: Any, *args: Any, **kwargs: Any) -> Any:
            if is_called(op, _ROPE):
                return _ops.q_norm_rope(q, *args[1:3], epsilon)
            return op(*args, **kwargs)

        return Deferred(q, turn_or_attend)

    def _kv_norm(self, norm: Any, kv: Any) -> Any:
        # A prefill on 0.13.0rc3 attends to these rows before it stores them.
        is_stored_at_once = IS_PAGED or not self._is_in_prefill
        if not (is_stored_at_once and self._choice.takes("kv_norm_rope_scatter", len(kv))):
            return norm(kv)
        angles: list[Any] = []

        def turn_or_store(op: Any, *args: Any, **_: Any) -> None:
            if is_called(op, _ROPE):
                angles.extend(args[1:3])
                return
            expect(op, _SCATTER)
            cache, slots = args[:2]
            _ops.kv_norm_rope_scatter(kv, norm.weight, *angles, slots, cache, norm.variance_epsilon)

        return Deferred(kv, turn_or_store)

    def _select(self, select: Callable[..., Any], *, cos: Any, **given: Any) -> Any:
        def note_the_angles(op: Any, q: Any, cos: Any, sin: Any, **_: Any) -> None:
            expect(op, _ROPE)
            self._query_angles = cos, sin

        if self._choice.takes("indexer_query", len(given["x"])):
            cos = Deferred(cos, note_the_angles)
        return select(cos=cos, **given)

    def _spread(self, spread: Callable[..., Any], x: Any, hadamard: Any) -> Any:
        matrix = hadamard if IS_PAGED else hadamard.hadamard
        if self._query_angles:
            return self._query(x, matrix)
        is_keys = self._is_in_a_wired_layer and x[0].numel() == len(matrix)
        if is_keys and self._choice.takes("indexer_keys", len(x)):
            return _keys(x, matrix)
        return spread(x, hadamard)

    def _spread_in_two_steps(self, spread: Callable[..., Any], q: Any, hadamard: Any) -> Any:
        return (self._query(q, hadamard), None, None) if self._query_angles else spread(q, hadamard)

    def _query(self, q: Any, hadamard: Any) -> Deferred:
        angles, self._query_angles = self._query_angles or (), None

        def quantise(op: Any, q: Any, **_: Any) -> Any:
            expect(op, _QUANTISE)
            return _ops.indexer_query(q, *angles, hadamard)

        return Deferred(q, quantise)


def _keys(keys: Any, hadamard: Any) -> Deferred:
    caches = []

    def quantise_or_store(op: Any, *args: Any, **_: Any) -> Any:
        if is_called(op, _QUANTISE):
            return Deferred(keys, quantise_or_store), Deferred(keys[..., 0], quantise_or_store)
        expect(op, _SCATTER)
        # The codes come first, and then their scales.
        caches.append(args[0])
        return _ops.indexer_keys(keys, hadamard, args[1], *caches) if len(caches) == 2 else None

    return Deferred(keys, quantise_or_store)


def _scale_unless_deferred(stock: Callable[..., Any], q: Any, *args: Any, **kwargs: Any) -> Any:
    return q if isinstance(q, Deferred) else stock(q, *args, **kwargs)


def _around(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """0.13.0rc3 lacks those that later releases use for their second stream."""
    if hasattr(owner, name):
        setattr(owner, name, partial(wrapper, getattr(owner, name)))
