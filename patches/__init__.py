"""The patches: the only code that touches vllm or vllm-ascend."""

if __name__ != "dsv4_patch.patches":
    raise ImportError("import this as dsv4_patch.patches, or each patch would be loaded twice")
