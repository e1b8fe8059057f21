"""The wire formats of the three chat APIs, which are the same on every vllm release.

Messages and Responses requests are rewritten as chat-completions bodies, so one reader checks all.
"""

import json
from typing import Any

Json = dict[str, Any]

# What begins the payload of a server-sent event.
DATA = "data: "
compact_json = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode
