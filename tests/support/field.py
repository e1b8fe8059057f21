"""Small requests that reproduce faults which real clients met."""

import json
import re
from pathlib import Path

_FOLDER = Path(__file__).parents[1] / "data/field/requests"


def field_requests(number):
    """Returns the path and body of each request in a file. `@WORDS:n` becomes about n tokens."""
    (file,) = _FOLDER.glob(f"{number:02}-*.json")
    text = re.sub(r"@WORDS:(\d+)", lambda found: " tea" * int(found[1]), file.read_text())
    return [(each["path"], each["body"]) for each in json.loads(text)["requests"]]
