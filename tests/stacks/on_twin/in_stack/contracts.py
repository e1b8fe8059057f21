"""Calls the twin's ops directly, and prints what happened."""

import torch

import torch_npu
from dsv4_twin import ledger
from dsv4_twin.device import power_on

power_on()


def compress(tokens, ratio, table=(1, 2), hidden=1024, dtype=torch.bfloat16, spare_rope_rows=0):
    """Returns the output, and the positions whose compressor state was stored."""
    coff = 2 if ratio == 4 else 1
    weight = torch.randn(coff * 128, hidden, dtype=dtype)
    state, scores = torch.empty(2, 3, 128, coff * 128)
    angles = torch.ones(tokens // ratio + 1 + spare_rope_rows, 64, dtype=dtype)
    table, lengths, start = (
        torch.tensor(x, dtype=torch.int32) for x in ([table], [0, tokens], [0])
    )
    output, *_ = torch.ops._C_ascend.compressor(
        *(torch.randn(tokens, hidden, dtype=dtype), weight, weight, state, scores),
        *(torch.zeros(ratio, coff * 128), torch.ones(128, dtype=dtype), angles, angles),
        *(table, table, lengths, None, start, 64, ratio, coff, 1e-6, 2, False),
    )
    return output, (state[..., 0].flatten().isfinite().nonzero()[:, 0] - 128).tolist()


for what, attempt in {
    "an op that it lacks": lambda: torch.ops._C_ascend.npu_hc_pre_inv_rms(torch.ones(1)),
    "a name that torch_npu lacks": lambda: torch_npu.npu_swigloo,
    "fp32 activations": lambda: compress(10, 4, dtype=torch.float32),
    "a hidden size of 768": lambda: compress(10, 4, hidden=768),
    "a rope row too many": lambda: compress(10, 4, spare_rope_rows=1),
    "fresh memory is NaN": lambda: bool(torch.empty(3, device="npu").isnan().all()),
    "rows stored for 0..9 at ratio 4": lambda: compress(10, 4)[1],
    "rows stored for 0..127 at ratio 128": lambda: compress(128, 128)[1],
    "rows stored for 0..129 at ratio 128": lambda: compress(130, 128)[1],
    "rows stored through block 0": lambda: compress(10, 4, table=(0, 0))[1],
    "entries written of 3": lambda: compress(10, 4)[0][:, 0].isfinite().tolist(),
    "launches": lambda: ledger.launches["compressor"],
    "bytes are counted": lambda: ledger.operand_bytes["compressor"] > 5 * 2 * 128 * 1024,
}.items():
    try:
        print(what, "->", attempt())
    except Exception as error:
        print(what, "->", type(error).__name__)
