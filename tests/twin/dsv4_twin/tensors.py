"""What the tiny checkpoints have in common: seeded weights, and ModelSlim's int8 format."""

import torch
from safetensors.torch import load_file


class SeededTensors:
    def __init__(self, seed):
        self.tensors = {}
        self.generator = torch.Generator().manual_seed(seed)

    def linear(self, name, outputs, inputs, gain=1.0):
        self.random(f"{name}.weight", outputs, inputs, std=gain * inputs**-0.5)

    def norm(self, name, width):
        self.random(f"{name}.weight", width, std=0.1, mean=1.0)

    def random(self, name, *shape, std=1.0, mean=0.0):
        self.tensors[name] = torch.randn(shape, generator=self.generator) * std + mean

    def in_bf16_steps(self):
        """Rounds the tensors to bf16 values, so that both precisions load the same model."""
        return {
            name: tensor.bfloat16().float() if tensor.is_floating_point() else tensor
            for name, tensor in self.tensors.items()
        }


def as_modelslim(tensors, quantised):
    """Returns the tensors, with those that match `quantised` in int8, and their description."""
    stored, kinds = {}, {}
    for name, weight in tensors.items():
        parts = {name: weight}
        if quantised.fullmatch(name):
            scale = (weight.abs().amax(dim=1, keepdim=True) / 127).bfloat16().float()
            int8 = (weight / scale).round().clamp(-127, 127).to(torch.int8)
            parts = {name: int8, f"{name}_scale": scale, f"{name}_offset": scale * 0}
        stored |= parts
        kinds |= dict.fromkeys(parts, "W8A8_DYNAMIC" if len(parts) > 1 else "FLOAT")
    about = {"version": "1.0.0", "model_quant_type": "W8A8_DYNAMIC", "group_size": 0}
    return stored, about | kinds


def stored_in(folder):
    return dict(each for path in folder.glob("*.safetensors") for each in load_file(path).items())


def dequantised(stored):
    return {
        name: tensor * stored[f"{name}_scale"] if tensor.dtype == torch.int8 else tensor
        for name, tensor in stored.items()
        if not name.endswith(("weight_scale", "weight_offset"))
    }
