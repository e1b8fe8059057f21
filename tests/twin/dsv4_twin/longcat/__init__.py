"""A tiny LongCat-Flash-Lite, and its oracle."""
