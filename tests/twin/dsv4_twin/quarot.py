"""QuaRot: the same model in a rotated basis, with its norms' weights folded into their readers."""

import re

import torch
from safetensors.torch import save_file
from scipy.linalg import hadamard

FILE = "optional/quarot.safetensors"
_BLOCK = 32
# The norm that feeds each reader, as a suffix for the reader's first group.
_READERS = {
    r"(.*\.)attn\.(wq_a|wkv|.*weights_proj|.*compressor\.w(kv|gate))\.weight": "attn_norm",
    r"(.*\.)ffn\.(gate|.*w[13])\.weight": "ffn_norm",
    r"(.*\.)(indexer\.)wq_b\.weight": "q_norm",
    r"(.*attn\.)wq_b\.weight": "q_norm",
    r"(.*\.)e_proj\.weight": "enorm",
    r"(.*\.)h_proj\.weight": "hnorm",
    r"(|mtp\.0\.)head\.weight": "norm",
}
_WRITERS = re.compile(r".*\.(wo_b|w2|e_proj|h_proj|wq_a)\.weight")
_HOLD_STREAMS = re.compile(r"embed\.weight|.*tok_emb\.weight|.*hc_\w+_fn")


def rotate(tensors, folder, seed):
    """Returns the new tensors and the description's `optional`, and writes the rotation's file."""
    generator = torch.Generator().manual_seed(seed)
    hidden, latent = tensors["layers.0.attn.wq_a.weight"].shape[::-1]
    rotations = {size: _rotation(size, generator) for size in (hidden, latent)}
    rotated = dict(tensors)
    for name, tensor in tensors.items():
        for reader, norm in _READERS.items():
            if match := re.fullmatch(reader, name):
                weight = tensors[f"{match[1]}{norm}.weight"]
                rotated[name] = (tensor * weight) @ rotations[len(weight)]
                rotated[f"{match[1]}{norm}.weight"] = torch.ones_like(weight)
        if _WRITERS.fullmatch(name):
            rotated[name] = rotations[len(tensor)].T @ rotated[name]
        if _HOLD_STREAMS.fullmatch(name):
            rotated[name] = (tensor.unflatten(1, (-1, hidden)) @ rotations[hidden]).flatten(1)
    (folder / FILE).parent.mkdir(exist_ok=True)
    save_file({"global_rotation": rotations[hidden]}, folder / FILE)
    return rotated, {"quarot": {"rotation_map": {"global_rotation": FILE}}}


def _rotation(size, generator):
    block = torch.tensor(hadamard(_BLOCK), dtype=torch.float32) / _BLOCK**0.5
    signs = torch.randint(2, (size, 1), generator=generator) * 2 - 1
    return signs * torch.block_diag(*[block] * (size // _BLOCK))
