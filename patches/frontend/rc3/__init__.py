"""Front-end code for vllm 0.13.0, the release that vllm-ascend 0.13.0rc3 uses."""

# These modules extend patches that serve every release. Discovery imports this package, but skips
# modules whose names begin with an underscore.
from dsv4_patch.patches.frontend.rc3 import _count_tokens, _front_end, _request_errors

__all__ = ["_count_tokens", "_front_end", "_request_errors"]
