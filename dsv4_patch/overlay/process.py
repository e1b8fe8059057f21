"""The overlay of this process."""

import os
from collections.abc import Mapping
from functools import cache

from dsv4_patch.overlay.discovery import discover, lock_path
from dsv4_patch.overlay.launch import Refusal, check_the_checker
from dsv4_patch.overlay.lock import read_lock
from dsv4_patch.overlay.overlay import Overlay
from dsv4_patch.overlay.settings import Settings, SettingsError
from dsv4_patch.overlay.source import Upstream


def load_overlay(
    environment: Mapping[str, str] = os.environ, upstream: Upstream | None = None
) -> Overlay:
    patches = discover()
    settings = Settings.read(environment, patches)
    return Overlay(patches, settings, upstream or Upstream.installed(), read_lock(lock_path()))


@cache
def current_overlay() -> Overlay:
    """A failure is not cached, so a second import of vllm fails like the first."""
    try:
        overlay = load_overlay()
    except SettingsError as error:
        raise Refusal(str(error)) from None
    check_the_checker(overlay)
    return overlay
