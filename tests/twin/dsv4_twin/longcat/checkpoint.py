"""Writes a tiny, seeded LongCat-Flash-Lite with the official tensor names, and a byte tokenizer."""

import argparse
import json
import re
from pathlib import Path

from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from dsv4_twin.tensors import SeededTensors, as_modelslim

# Attention has the published widths, which the device's ops fix.
FLASH = {
    "architectures": ["LongcatFlashForCausalLM"],
    "model_type": "longcat_flash",
    "torch_dtype": "bfloat16",
    "vocab_size": 512,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "hidden_size": 192,
    "ffn_hidden_size": 128,
    "expert_ffn_hidden_size": 64,
    "num_layers": 2,
    "num_attention_heads": 4,
    "q_lora_rank": 96,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "mla_scale_q_lora": True,
    "mla_scale_kv_lora": True,
    "n_routed_experts": 8,
    "zero_expert_num": 4,
    "zero_expert_type": "identity",
    "moe_topk": 4,
    "routed_scaling_factor": 3.0,
    "rms_norm_eps": 1e-5,
    "max_position_embeddings": 2560,
    "rope_theta": 5e6,
    "rope_scaling": {
        "rope_type": "yarn",
        "factor": 10.0,
        "original_max_position_embeddings": 256,
        "beta_fast": 32.0,
        "beta_slow": 1.0,
        "mscale": 1.0,
        "mscale_all_dim": 1.0,
    },
}
LITE = FLASH | {
    "architectures": ["LongcatFlashNgramForCausalLM"],
    "model_type": "longcat_flash_ngram",
    "ngram_vocab_size_ratio": 3,
    "emb_neighbor_num": 4,
    "emb_split_num": 4,
}
_W8A8 = re.compile(r".*\.(gate|up|down)_proj\.weight")


class _Writer(SeededTensors):
    def model(self, config):
        self._config, self._hidden = config, config["hidden_size"]
        self.random("model.embed_tokens.weight", config["vocab_size"], self._hidden, std=3.0)
        self.linear("lm_head", config["vocab_size"], self._hidden)
        self.norm("model.norm", self._hidden)
        for layer in (f"model.layers.{index}" for index in range(config["num_layers"])):
            self._experts(f"{layer}.mlp")
            for half in range(2):
                self._attention(f"{layer}.self_attn.{half}")
                self._mlp(f"{layer}.mlps.{half}", config["ffn_hidden_size"])
                for norm in ("input", "post_attention"):
                    self.norm(f"{layer}.{norm}_layernorm.{half}", self._hidden)
        if "emb_split_num" in config:
            self._tables(config["emb_split_num"] * (config["emb_neighbor_num"] - 1))
        return self.in_bf16_steps()

    def _tables(self, count):
        rows = self._config["ngram_vocab_size_ratio"] * self._config["vocab_size"]
        width, prefix = self._hidden // count, "model.ngram_embeddings"
        for table in range(count):
            self.random(f"{prefix}.embedders.{table}.weight", rows + 2 * table + 1, width, std=3.0)
            self.linear(f"{prefix}.post_projs.{table}", self._hidden, width)

    def _attention(self, name):
        config = self._config
        heads, query, latent = (
            config[k] for k in ("num_attention_heads", "q_lora_rank", "kv_lora_rank")
        )
        plain, rotary, value = (config[f"{k}_head_dim"] for k in ("qk_nope", "qk_rope", "v"))
        self.linear(f"{name}.q_a_proj", query, self._hidden)
        self.norm(f"{name}.q_a_layernorm", query)
        self.linear(f"{name}.q_b_proj", heads * (plain + rotary), query)
        self.linear(f"{name}.kv_a_proj_with_mqa", latent + rotary, self._hidden)
        self.norm(f"{name}.kv_a_layernorm", latent)
        self.linear(f"{name}.kv_b_proj", heads * (plain + value), latent)
        self.linear(f"{name}.o_proj", self._hidden, heads * value)

    def _experts(self, name):
        real = self._config["n_routed_experts"]
        choices = real + self._config["zero_expert_num"]
        self.linear(f"{name}.router.classifier", choices, self._hidden)
        self.random(f"{name}.router.e_score_correction_bias", choices, std=0.03)
        for expert in range(real):
            self._mlp(f"{name}.experts.{expert}", self._config["expert_ffn_hidden_size"])

    def _mlp(self, name, width):
        self.linear(f"{name}.gate_proj", width, self._hidden)
        self.linear(f"{name}.up_proj", width, self._hidden)
        self.linear(f"{name}.down_proj", self._hidden, width)


def _write_tokenizer(folder, size):
    pieces = ["<unk>", "<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    pieces += (f"w{number}" for number in range(size - len(pieces)))
    tokenizer = Tokenizer(models.BPE({piece: n for n, piece in enumerate(pieces)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": "<s>",
        "eos_token": "</s>",
        "chat_template": "{% for m in messages %}{{ m.role }}:{{ m.content }}</s>{% endfor %}",
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def write_checkpoint(folder, config, seed, w8a8):
    folder.mkdir(parents=True, exist_ok=True)
    tensors = _Writer(seed).model(config)
    if w8a8:
        tensors, description = as_modelslim(tensors, _W8A8)
        (folder / "quant_model_description.json").write_text(json.dumps(description, indent=2))
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    _write_tokenizer(folder, config["vocab_size"])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--w8a8", action="store_true", help="the MLPs and experts, as ModelSlim")
    parser.add_argument("--flash", action="store_true", help="plain Flash, with no n-gram tables")
    parser.add_argument("--remote-code", action="store_true", help="in place of a model_type")
    given = parser.parse_args()
    chosen = dict(FLASH if given.flash else LITE)
    if given.remote_code:
        chosen["auto_map"] = {"AutoConfig": f"absent.{chosen.pop('model_type')}"}
    write_checkpoint(given.folder, chosen, given.seed, given.w8a8)
