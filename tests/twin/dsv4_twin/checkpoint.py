"""Writes a tiny, seeded DeepSeek-V4 checkpoint with the official tensor names.

Its shapes are legal for the device, except the mHC kernels' fixed hidden size.
"""

import argparse
import json
import re
from pathlib import Path

import torch
from safetensors.torch import save_file

from dsv4_twin import quarot
from dsv4_twin.tensors import SeededTensors, as_modelslim

# The official keys only. The YaRN values are Flash's, and the SwiGLU limit is one that bites.
CONFIG = {
    "architectures": ["DeepseekV4ForCausalLM"],
    "model_type": "deepseek_v4",
    "torch_dtype": "bfloat16",
    "vocab_size": 512,
    "bos_token_id": 0,
    "eos_token_id": 1,
    "hidden_size": 1024,
    "num_hidden_layers": 5,
    "num_nextn_predict_layers": 1,
    "compress_ratios": [0, 0, 4, 128, 4, 0],
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": False,
    "hc_mult": 4,
    "hc_sinkhorn_iters": 20,
    "hc_eps": 1e-6,
    "num_attention_heads": 8,
    "num_key_value_heads": 1,
    "head_dim": 512,
    "qk_rope_head_dim": 64,
    "q_lora_rank": 64,
    "o_groups": 2,
    "o_lora_rank": 64,
    "sliding_window": 128,
    "index_n_heads": 64,
    "index_head_dim": 128,
    "index_topk": 512,
    "max_position_embeddings": 16384,
    "rope_theta": 10000,
    "compress_rope_theta": 160000,
    "rope_scaling": {
        "type": "yarn",
        "factor": 16,
        "beta_fast": 32,
        "beta_slow": 1,
        "original_max_position_embeddings": 65536,
    },
    "n_routed_experts": 8,
    "n_shared_experts": 1,
    "num_experts_per_tok": 2,
    "num_hash_layers": 2,
    "moe_intermediate_size": 64,
    "hidden_act": "silu",
    "scoring_func": "sqrtsoftplus",
    "topk_method": "noaux_tc",
    "norm_topk_prob": True,
    "routed_scaling_factor": 1.5,
    "swiglu_limit": 1.5,
}
# The same values under rc3's own names, without which stock builds a model of Flash's sizes.
RC3_KEYS = {"n_hash_layers": 2, "n_activated_experts": 2, "moe_inter_dim": 64}
DSPARK = {
    "dspark_block_size": 5,
    "dspark_noise_token_id": 500,
    "dspark_target_layer_ids": [2, 3, 4],
    "dspark_markov_rank": 512,
    "compress_ratios": [0, 0, 4, 128, 4, 0, 0, 0],
}
DSPARK_STAGES = 3
# After 0.13.0rc3 the rope tables have a row for each position that YaRN reaches: 1 GiB for Flash.
SHORT_YARN = {"rope_scaling": CONFIG["rope_scaling"] | {"original_max_position_embeddings": 1024}}
# What ModelSlim's V4 recipe quantises. The router gate is not among them.
W8A8 = re.compile(r".*\.(attn\.(wq_a|wq_b|wkv|indexer\.wq_b)|w[123])\.weight")
# Quiet sublayers leave the next token mostly to the current one, so that drafts are often right.
_SUBLAYER_GAIN = 0.3


class _Writer(SeededTensors):
    def __init__(self, config, seed):
        super().__init__(seed)
        self._config = config
        self._hidden = config["hidden_size"]

    def model(self):
        config = self._config
        self.random("embed.weight", config["vocab_size"], self._hidden)
        self.linear("head", config["vocab_size"], self._hidden)
        self.norm("norm", self._hidden)
        self._mixer("hc_head", config["hc_mult"], scales=1)
        for index, ratio in enumerate(config["compress_ratios"][: config["num_hidden_layers"]]):
            self._block(f"layers.{index}", ratio, is_hashed=index < config["num_hash_layers"])
        if "dspark_block_size" in config:
            self._dspark()
        else:
            self._draft_head()
        return self.in_bf16_steps()

    def _dspark(self):
        config, last = self._config, f"mtp.{DSPARK_STAGES - 1}"
        for stage in range(DSPARK_STAGES):
            self._block(f"mtp.{stage}", ratio=0, is_hashed=False)
        read = self._hidden * len(config["dspark_target_layer_ids"])
        self.linear("mtp.0.main_proj", self._hidden, read)
        self.norm("mtp.0.main_norm", self._hidden)
        self.norm(f"{last}.norm", self._hidden)
        self._mixer(f"{last}.hc_head", config["hc_mult"], scales=1)
        self.linear(f"{last}.confidence_head.proj", 1, self._hidden + config["dspark_markov_rank"])
        # The Markov head holds what the target makes of the last token alone, so it is often right.
        head, embed, norm = (self.tensors[f"{name}.weight"] for name in ("head", "embed", "norm"))
        self.tensors[f"{last}.norm.weight"] *= 0.2
        self.tensors[f"{last}.markov_head.markov_w1.weight"] = torch.eye(len(embed))
        self.tensors[f"{last}.markov_head.markov_w2.weight"] = head @ (embed * norm).T

    def _draft_head(self):
        self._block("mtp.0", ratio=0, is_hashed=False)
        for name in ("e", "h"):
            self.norm(f"mtp.0.{name}norm", self._hidden)
            self.linear(f"mtp.0.{name}_proj", self._hidden, self._hidden, gain=0.1)
        self.tensors["mtp.0.e_proj.weight"] += torch.eye(self._hidden)
        self._mixer("mtp.0.hc_head", self._config["hc_mult"], scales=1)
        for own, targets in (("emb.tok_emb", "embed"), ("head", "head"), ("norm", "norm")):
            self.tensors[f"mtp.0.{own}.weight"] = self.tensors[f"{targets}.weight"].clone()

    def _block(self, block, ratio, is_hashed):
        streams = self._config["hc_mult"]
        for sublayer in ("attn", "ffn"):
            self.norm(f"{block}.{sublayer}_norm", self._hidden)
            self._mixer(f"{block}.hc_{sublayer}", streams * (streams + 2), scales=3)
        self._attention(f"{block}.attn", ratio)
        self._experts(f"{block}.ffn", is_hashed)

    def _attention(self, attn, ratio):
        config = self._config
        heads, width, rank = (config[k] for k in ("num_attention_heads", "head_dim", "q_lora_rank"))
        merged = config["o_groups"] * config["o_lora_rank"]
        self.linear(f"{attn}.wq_a", rank, self._hidden)
        self.norm(f"{attn}.q_norm", rank)
        self.linear(f"{attn}.wq_b", heads * width, rank)
        self.linear(f"{attn}.wkv", width, self._hidden)
        self.norm(f"{attn}.kv_norm", width)
        self.random(f"{attn}.attn_sink", heads)
        self.linear(f"{attn}.wo_a", merged, heads * width // config["o_groups"], gain=2)
        self.linear(f"{attn}.wo_b", self._hidden, merged, gain=_SUBLAYER_GAIN)
        if ratio:
            self._compressor(f"{attn}.compressor", ratio, width)
        if ratio == 4:
            heads, width = config["index_n_heads"], config["index_head_dim"]
            self.linear(f"{attn}.indexer.wq_b", heads * width, rank)
            self.linear(f"{attn}.indexer.weights_proj", heads, self._hidden)
            self._compressor(f"{attn}.indexer.compressor", ratio, width)

    def _compressor(self, name, ratio, width):
        projected = width * (2 if ratio == 4 else 1)
        self.random(f"{name}.ape", ratio, projected)
        self.linear(f"{name}.wkv", projected, self._hidden)
        self.linear(f"{name}.wgate", projected, self._hidden)
        self.norm(f"{name}.norm", width)

    def _experts(self, ffn, is_hashed):
        config = self._config
        count, width = config["n_routed_experts"], config["moe_intermediate_size"]
        self.linear(f"{ffn}.gate", count, self._hidden)
        if is_hashed:
            draws = torch.rand(config["vocab_size"], count, generator=self.generator)
            self.tensors[f"{ffn}.gate.tid2eid"] = draws.topk(config["num_experts_per_tok"]).indices
        else:
            self.random(f"{ffn}.gate.bias", count, std=0.2)
        for expert in ("shared_experts", *(f"experts.{index}" for index in range(count))):
            self.linear(f"{ffn}.{expert}.w1", width, self._hidden)
            self.linear(f"{ffn}.{expert}.w3", width, self._hidden)
            self.linear(f"{ffn}.{expert}.w2", self._hidden, width, gain=_SUBLAYER_GAIN)

    def _mixer(self, name, outputs, scales):
        inputs = self._config["hc_mult"] * self._hidden
        self.random(f"{name}_fn", outputs, inputs, std=inputs**-0.5)
        self.random(f"{name}_base", outputs, std=0.5)
        self.random(f"{name}_scale", scales, std=0.1, mean=0.5)


def write_checkpoint(
    folder, config, seed=0, w8a8=False, rotated=False, drafter_first=False, mtp_copies=True
):
    folder.mkdir(parents=True, exist_ok=True)
    tensors = _Writer(config, seed).model()
    optional = {}
    if rotated:
        tensors, optional = quarot.rotate(tensors, folder, seed)
    if not mtp_copies:
        del tensors["mtp.0.emb.tok_emb.weight"], tensors["mtp.0.head.weight"]
    if w8a8:
        tensors, description = as_modelslim(tensors, W8A8)
        description["optional"] = optional
        (folder / "quant_model_description.json").write_text(json.dumps(description, indent=2))
    if drafter_first:
        drafter = {name: tensors.pop(name) for name in list(tensors) if name.startswith("mtp.")}
        save_file(drafter, folder / "drafter.safetensors")
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config, indent=2))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--w8a8", action="store_true", help="in ModelSlim's format")
    parser.add_argument("--quarot", action="store_true")
    parser.add_argument("--dspark", action="store_true", help="in place of the MTP head")
    parser.add_argument("--drafter-first", action="store_true", help="in a shard of its own")
    parser.add_argument("--no-mtp-copies", action="store_true", help="of the embedding and head")
    parser.add_argument("--short-yarn", action="store_true", help="for quicker starts")
    parser.add_argument("--official-keys-only", action="store_true")
    parser.add_argument("--config", type=json.loads, default={}, help="JSON of keys to change")
    given = parser.parse_args()
    chosen = CONFIG | ({} if given.official_keys_only else RC3_KEYS)
    chosen |= (DSPARK if given.dspark else {}) | (SHORT_YARN if given.short_yarn else {})
    chosen |= given.config
    write_checkpoint(
        given.folder,
        chosen,
        given.seed,
        given.w8a8,
        given.quarot,
        given.drafter_first,
        not given.no_mtp_copies,
    )
