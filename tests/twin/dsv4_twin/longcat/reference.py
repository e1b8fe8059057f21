"""transformers' LongCat-Flash, fed with embeddings from the scalar hash."""

import json

import torch
from transformers import LongcatFlashConfig, LongcatFlashForCausalLM

from dsv4_twin.longcat.hashing import ids_at
from dsv4_twin.tensors import dequantised, stored_in


class LongcatReference:
    """Computes logits in fp32. It dequantises int8 weights, and does not round activations."""

    def __init__(self, folder):
        self._config = json.loads((folder / "config.json").read_bytes())
        self._tensors = tensors = dequantised(stored_in(folder))
        keys = json.loads(json.dumps(self._config | {"torch_dtype": "float32"}))
        keys.pop("model_type", None)
        self.target = LongcatFlashForCausalLM(LongcatFlashConfig(**keys)).eval()
        for name, weight in self.target.state_dict().items():
            if name.endswith(("experts.gate_up_proj", "experts.down_proj")):
                prefix, _, packed = name.removesuffix("_proj").rpartition(".")
                for expert in range(self._config["n_routed_experts"]):
                    parts = (f"{prefix}.{expert}.{each}_proj.weight" for each in packed.split("_"))
                    weight[expert] = torch.cat([tensors[part] for part in parts])
            else:
                weight.copy_(tensors[name])

    def run(self, tokens):
        return (self.target(inputs_embeds=self._embed(tokens)[None], use_cache=False).logits[0],)

    def _embed(self, tokens):
        terms = [self._tensors["model.embed_tokens.weight"][tokens]]
        if "emb_split_num" in self._config:
            ids = [ids_at(self._config, tokens, position) for position in range(len(tokens))]
            for table, rows in enumerate(zip(*ids, strict=True)):
                entries, projection = (
                    self._tensors[f"model.ngram_embeddings.{kind}.{table}.weight"]
                    for kind in ("embedders", "post_projs")
                )
                terms.append(entries[list(rows)] @ projection.T)
        return sum(terms) / len(terms)
