"""Each query head's RMS norm and RoPE, in place."""
