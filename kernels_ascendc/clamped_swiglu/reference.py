from torch import Tensor

from dsv4_patch.kernels.setting import Examples


def run(gate_and_up: Tensor, limit: float) -> Tensor:
    gate, up = gate_and_up.float().chunk(2, dim=1)
    gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    return (gate * gate.sigmoid() * up).to(gate_and_up.dtype)


def example(make: Examples) -> tuple[object, ...]:
    return make.normal(make.tokens, 2 * make.setting.expert_width, scale=8), 10.0
