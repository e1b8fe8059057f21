"""DSpark in plain torch. transformers lends only the parts that an ordinary block has too."""

import torch
import torch.nn.functional as F

from dsv4_twin.ops.elementwise import rotated


class DSpark:
    def __init__(self, config, tensors, stages):
        """`stages` is a transformers model whose layers, norm and head are the drafter's."""
        self._config, self._tensors, self._stages = config, tensors, stages
        self._last = f"mtp.{len(stages.model.layers) - 1}"

    def context(self, layer_outputs):
        """One vector a position, from the target's streams after each of its chosen layers."""
        means = [
            layer_outputs[each].mean(dim=1) for each in self._config["dspark_target_layer_ids"]
        ]
        projected = self._linear("mtp.0.main_proj", torch.cat(means, dim=1))
        return self._norm("mtp.0.main_norm", projected)

    def logits(self, context, sampled, width):
        """Rows for the `width` tokens after `sampled`, which follows the context."""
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
        """Each slot sees the last window of the context, and the whole block."""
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
        width = self._config["qk_rope_head_dim"]
        frequencies = 1 / self._config["rope_theta"] ** (torch.arange(0, width, 2) / width)
        angles = (positions[:, None, None] * frequencies).repeat_interleave(2, dim=2)
        return torch.cat((x[..., :-width], rotated(x[..., -width:], angles.cos(), angles.sin())), 2)

    def _linear(self, name, x):
        return x @ self._tensors[f"{name}.weight"].T

    def _norm(self, name, x):
        weight = self._tensors[f"{name}.weight"]
        return F.rms_norm(x, weight.shape, weight, self._config["rms_norm_eps"])
