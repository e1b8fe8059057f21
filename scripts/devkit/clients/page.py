"""Reads each client's settings from docs/clients.md, so that what is run is what users copy."""

import re

from devkit.cache import REPO

PAGE = REPO / "docs" / "clients.md"
MODEL, KEY = "dsv4", "none"
WINDOW = 131072


def settings(title: str, window: int = WINDOW) -> str:
    """The first block of code under a client's heading, for a server with this window."""
    section = PAGE.read_text().partition(f"\n### {title}\n")[2]
    block = re.match(r"(?s)(?:(?!\n#).)*?\n```\w+\n(.*?)```", section)
    if not block:
        raise LookupError(f"{PAGE} has no settings for {title}")
    return block[1].replace(str(WINDOW), str(window))
