"""A reference for the DSpark drafter, in plain torch.

transformers has no DSpark, but it provides the parts that an ordinary decoder layer has too,
including RoPE. Nothing here may use the twin's ops: a mistake in one would be on both sides of the
comparison, and cancel out.
"""

import torch
import torch.nn.functional as F
from transformers.models.deepseek_v4.modeling_deepseek_v4 import apply_rotary_pos_emb


class DSpark:
    def __init__(self, config, tensors, stages):
        """`stages` is a transformers model whose layers, norm and head are the drafter's."""
        self._config, self._tensors, self._stages = config, tensors, stages
        self._last = f"mtp.{len(stages.model.layers) - 1}"

    def context(self, layer_outputs):
        """Returns one vector per position, from the target's streams after the layers that
        `dspark_target_layer_ids` names.
        """
        means = [
            layer_outputs[each].mean(dim=1) for each in self._config["dspark_target_layer_ids"]
        ]
        projected = self._linear("mtp.0.main_proj", torch.cat(means, dim=1))
        return self._norm("mtp.0.main_norm", projected)

    def logits(self, context, sampled, width):
        """Returns the logits of `width` draft tokens. `sampled` is the token after the context."""
        tokens = [sampled, *[self._config["dspark_noise_token_id"]] * (width - 1)]
        model = self._stages.model
        streams = self._tensors["embed.weight"][tokens][None, :, None]
        streams = streams.expand(-1, -1, self._config["hc_mult"], -1)
        for stage, block in enumerate(model.layers):

            def attend(x, stage=stage, **_):
                return self._attend(f"mtp.{stage}.attn", context, x[0])[None], None

            block.self_attn.forward = attend
            streams = block(streams)
        return self._stages.lm_head(model.norm(model.hc_head(streams)))[0]

    def markov_bias(self, previous_token):
        embedding = self._tensors[f"{self._last}.markov_head.markov_w1.weight"][previous_token]
        return self._linear(f"{self._last}.markov_head.markov_w2", embedding)

    def _attend(self, attn, context, x):
        """Each draft token attends to the context's last window and to the whole draft block."""
        config = self._config
        first = max(0, len(context) - config["sliding_window"])
        positions = torch.arange(first, len(context) + len(x))
        own = positions[-len(x) :]
        keys = self._linear(f"{attn}.wkv", torch.cat((context[first:], x)))
        keys = self._rope(self._norm(f"{attn}.kv_norm", keys)[:, None], positions)[:, 0]
        queries = self._norm(f"{attn}.q_norm", self._linear(f"{attn}.wq_a", x))
        queries = self._linear(f"{attn}.wq_b", queries).unflatten(1, (-1, config["head_dim"]))
        queries = self._rope(
            F.rms_norm(queries, queries.shape[2:], eps=config["rms_norm_eps"]), own
        )
        scores = queries @ keys.T * config["head_dim"] ** -0.5
        sinks = self._tensors[f"{attn}.attn_sink"][:, None].expand(len(x), -1, 1)
        weights = torch.cat((scores, sinks), dim=2).softmax(dim=2)[..., :-1]
        groups = self._rope(weights @ keys, -own).reshape(len(x), config["o_groups"], -1)
        projections = self._tensors[f"{attn}.wo_a.weight"].unflatten(0, (config["o_groups"], -1))
        return self._linear(
            f"{attn}.wo_b", torch.einsum("tgi,goi->tgo", groups, projections).flatten(1)
        )

    def _rope(self, x, positions):
        """Applies the RoPE of the window-only layers to `x`, of shape (tokens, heads, channels)."""
        cos, sin = self._stages.model.rotary_emb(x, positions[None], layer_type="main")
        return apply_rotary_pos_emb(x, cos[0], sin[0])

    def _linear(self, name, x):
        return x @ self._tensors[f"{name}.weight"].T

    def _norm(self, name, x):
        weight = self._tensors[f"{name}.weight"]
        return F.rms_norm(x, weight.shape, weight, self._config["rms_norm_eps"])
