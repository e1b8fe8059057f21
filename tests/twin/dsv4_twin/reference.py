"""transformers' DeepSeek-V4 on one of our checkpoints, and plain drafters built from it."""

import json
from tempfile import TemporaryDirectory

import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, DynamicCache

from dsv4_twin.checkpoint import DSPARK_STAGES, RC3_KEYS
from dsv4_twin.dspark import DSpark
from dsv4_twin.tensors import dequantised, stored_in

# Its attention is quadratic in what it is given at once.
_TOKENS_AT_ONCE = 256
_QUANTISED = ("q_a_proj", "q_b_proj", "self_attn.kv_proj", "gate_proj", "up_proj", "down_proj")


class Reference:
    def __init__(self, folder):
        config = json.loads((folder / "config.json").read_bytes())
        stored = stored_in(folder)
        self._tensors = tensors = dequantised(stored)
        self._eps = config["rms_norm_eps"]
        self.target = _load(config, {n: t for n, t in tensors.items() if not n.startswith("mtp.")})
        stages = DSPARK_STAGES if "dspark_block_size" in config else 1
        blocks = {
            "num_hidden_layers": stages,
            "compress_ratios": [0] * stages,
            "num_hash_layers": 0,
        }
        self._draft = _load(config | blocks, dict(_as_a_model(tensors)))
        self.dspark = DSpark(config, tensors, self._draft) if stages > 1 else None
        # A test may replace this, to break ties as the engine did.
        self.round = lambda rows, scales: (rows / scales).round()
        if len(stored) > len(tensors):
            for model in (self.target, self._draft):
                self._quantise_activations(model)

    def run(self, tokens):
        """Returns the logits, and the residual streams from before they are merged."""
        cache = DynamicCache(config=self.target.config)
        parts = [
            _with_streams(self.target, input_ids=chunk[None], past_key_values=cache, use_cache=True)
            for chunk in torch.tensor(tokens).split(_TOKENS_AT_ONCE)
        ]
        return tuple(map(torch.cat, zip(*parts, strict=True)))

    def draft(self, streams, next_tokens, first=0):
        """The MTP block. Row p reads the target's streams at p and the token at p + 1.

        Rows before `first` are left out, which is exact for rows a whole window later.
        """
        positions, streams = torch.arange(first, len(streams))[None], streams[first:]
        embedded = self._draft.model.embed_tokens.weight[next_tokens[first:]]
        mixed = self._project("e", embedded)[:, None] + self._project("h", streams)
        block = self._draft.model.layers[0]
        with block.register_forward_pre_hook(lambda *_: (mixed[None],)):
            inputs = {"inputs_embeds": embedded[None], "position_ids": positions}
            return _with_streams(self._draft, **inputs, use_cache=False)

    def _project(self, kind, x):
        norm, matrix = (self._tensors[f"mtp.0.{kind}{part}.weight"] for part in ("norm", "_proj"))
        return torch.nn.functional.rms_norm(x, norm.shape, norm, self._eps) @ matrix.T

    def _quantise_activations(self, model):
        for name, module in model.named_modules():
            is_linear = name.endswith(_QUANTISED) and "compressor" not in name
            if is_linear or name.endswith(("indexer.q_b_proj", ".experts")):
                module.register_forward_pre_hook(lambda _, x: (self._quantised(x[0]), *x[1:]))
            if name.endswith(".experts"):
                module._apply_gate = lambda x, gate=module._apply_gate: self._quantised(gate(x))

    def _quantised(self, x):
        rows = x.flatten(end_dim=-2)
        scales = rows.abs().amax(dim=1, keepdim=True) / 127
        return (self.round(rows, scales) * scales).view(x.shape)


def _as_a_model(tensors):
    """A drafter's blocks as a model's layers. Its own embedding and head replace the target's."""
    yield from ((name, tensors[name]) for name in ("embed.weight", "head.weight"))
    for name in filter(lambda name: name.startswith("mtp."), tensors):
        _, stage, part = name.split(".", 2)
        if part == "emb.tok_emb.weight":
            yield "embed.weight", tensors[name]
        elif part.startswith(("head.", "norm.", "hc_head")):
            yield part, tensors[name]
        elif part.startswith(("attn", "ffn", "hc_")):
            yield f"layers.{stage}.{part}", tensors[name]


def _load(config, tensors):
    with TemporaryDirectory() as folder:
        save_file(tensors, f"{folder}/model.safetensors")
        with open(f"{folder}/config.json", "w") as file:
            json.dump({key: value for key, value in config.items() if key not in RC3_KEYS}, file)
        model, report = AutoModelForCausalLM.from_pretrained(
            folder, dtype=torch.float32, experts_implementation="eager", output_loading_info=True
        )
    assert not any(report.values()), report
    return model


def _with_streams(model, **inputs):
    seen = []
    with model.model.hc_head.register_forward_pre_hook(lambda _, x: seen.append(x[0][0])):
        return model(**inputs).logits[0], seen[0]
