"""The wire formats of the three chat APIs, which are the same on every vllm release.

Messages and Responses requests are rewritten as chat-completions bodies, so one reader checks all.
"""

from typing import Any

Json = dict[str, Any]
