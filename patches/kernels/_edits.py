"""The attributes that `fused-kernels` replaces on live objects, once it has chosen its kernels."""

from dsv4_patch.overlay import Patch

_MODULE, _IMPL = "attention module", "AscendDSAImpl"


class FusionEdits:
    def __init__(self, patch: Patch) -> None:
        self.q_norm = patch.edits_instances(_MODULE, "triton_q_rms")
        self.hadamard = patch.edits_instances(_MODULE, "rotate_activation")
        self.forward = patch.edits_instances(_IMPL, "forward")
        self.prefill = patch.edits_instances(_IMPL, "_forward_prefill")
        self.decode = patch.edits_instances(_IMPL, "_forward_decode")
        self.select = patch.edits_instances(_IMPL, "indexer_select_qli")
        self.kv_norm = patch.edits_instances(_IMPL, "kv_norm")
        # These three exist only on releases that overlap attention's work on a second stream.
        self.hadamard_matmul = patch.edits_instances(_MODULE, "hadamard_linear", optional=True)
        self.hadamard_scale = patch.edits_instances(_MODULE, "hadamard_scale", optional=True)
        self.overlapped_select = patch.edits_instances(
            _IMPL, "cv_indexer_select_qli", optional=True
        )
        self.swiglu = patch.edits_instances("shared expert's activation", "forward")
