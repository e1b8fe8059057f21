"""The sizes of V4's KV cache that are the same on every release."""

# A C4 layer stores one compressed KV entry for every 4 tokens, and a C128 layer for every 128.
C4_RATIO = 4
C128_RATIO = 128

# The slots in one block at vllm-ascend's default `--block-size`.
BLOCK_SIZE = 128
