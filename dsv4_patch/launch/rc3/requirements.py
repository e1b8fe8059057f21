"""What config-keys imports until it has its own copy."""

# Official keys, by the names that 0.13.0rc3 reads them under.
RC3_KEYS = {
    "num_hash_layers": "n_hash_layers",
    "num_experts_per_tok": "n_activated_experts",
    "moe_intermediate_size": "moe_inter_dim",
    "qk_rope_head_dim": "rope_head_dim",
    "sliding_window": "window_size",
    "rms_norm_eps": "norm_eps",
    "scoring_func": "score_func",
}
