"""Torch code for LongCat-Flash and LongCat-Flash-Lite."""
