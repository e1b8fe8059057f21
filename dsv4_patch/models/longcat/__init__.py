"""Torch code for LongCat-Flash and LongCat-Flash-Lite. This file itself needs no torch."""

# The models' names under "architectures" in config.json.
FLASH = "LongcatFlashForCausalLM"
LITE = "LongcatFlashNgramForCausalLM"
