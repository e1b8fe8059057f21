"""The rules, which are data. docs/profile.md describes their keys."""

import json
import re
from pathlib import Path
from typing import Any

RULES: dict[str, Any] = json.loads(Path(__file__).with_suffix(".json").read_bytes())


def pattern(*groups: str) -> str:
    """Returns a regular expression for the kernels of these groups."""
    return "|".join(RULES["groups"][name]["kernels"] for name in groups) or "(?!)"


def origin_of(kernel: str) -> str | None:
    """Names the setting or patch that causes a kernel, from the first group that matches it."""
    groups = RULES["groups"].values()
    return next((each["behind"] for each in groups if re.search(each["kernels"], kernel)), None)
