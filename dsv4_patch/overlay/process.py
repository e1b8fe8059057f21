"""Loads the overlay, once for each process."""

import gc
import os
from collections.abc import Mapping
from contextlib import AbstractContextManager
from functools import cache, partial

from dsv4_patch.overlay.discovery import discover_or_stand_in, lock_path
from dsv4_patch.overlay.lock import read_lock
from dsv4_patch.overlay.overlay import Overlay
from dsv4_patch.overlay.settings import SWITCH, Settings, SettingsError
from dsv4_patch.overlay.source import Upstream
from dsv4_patch.overlay.start_up import LAUNCH_CHECK, Refusal, check_the_checker


class BrokenInstall(Exception):
    """So much of the overlay is missing that no patch can be judged."""


def load_overlay(
    environment: Mapping[str, str] = os.environ, upstream: Upstream | None = None
) -> Overlay:
    try:
        lock = read_lock(lock_path())
        patches = discover_or_stand_in(lock)
    except Exception as error:
        raise BrokenInstall(
            f"the overlay cannot be loaded: {error!r}. Install dsv4-patch again, or unset {SWITCH}"
        ) from error
    # Later patches wrap earlier ones, so the launch check then sees what all the others have done.
    patches.sort(key=lambda patch: patch.name == LAUNCH_CHECK)
    settings = Settings.read(environment, patches)
    return Overlay(patches, settings, upstream or Upstream.installed(), lock)


@cache
def current_overlay() -> Overlay:
    """Returns this process's overlay. A failure is not cached, so each import of vllm fails."""
    try:
        overlay = load_overlay()
    except (BrokenInstall, SettingsError) as error:
        raise Refusal(str(error)) from None
    _match_all(overlay)
    check_the_checker(overlay)
    overlay.after_failure = partial(check_the_checker, overlay)
    return overlay


def _match_all(overlay: Overlay) -> None:
    """Matches every patch at once, so that the garbage collector never walks a syntax tree.

    It would spend twice as long on them as parsing takes, and they have no cycles.
    """
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        for patch in overlay.patches:
            overlay.fits(patch)
    finally:
        overlay.upstream.drop_syntax_trees()
        if was_collecting:
            gc.enable()


def around_import(module: str) -> AbstractContextManager[None]:
    """Applies the patches that wait for a module. dsv4_patch.pth gives this to the import hook."""
    return current_overlay().importing(module)
