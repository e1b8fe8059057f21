"""Each token's KV row: its RMS norm, its RoPE, and the write to its slot in the window."""
