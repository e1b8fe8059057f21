"""The wire formats of the three chat APIs, which are the same on every vllm release.

Messages and Responses requests are converted to chat-completions bodies, so that one reader checks
the requests of all three.
"""

import json
from typing import Any

Json = dict[str, Any]

# The prefix of the data line in a server-sent event.
DATA = "data: "
compact_json = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode
