"""LongCat-Flash and LongCat-Flash-Lite. No patch here acts on another model."""
