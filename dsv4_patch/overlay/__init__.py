"""Declaring, matching, applying, undoing and reporting patches."""

from dsv4_patch.overlay.declaration import Guards, Patch

__all__ = ["Guards", "Patch"]
