"""Declaring, matching, trying, applying, undoing and reporting patches."""

from dsv4_patch.overlay.declaration import Guards, Patch
from dsv4_patch.overlay.trials import Moment

__all__ = ["Guards", "Moment", "Patch"]
