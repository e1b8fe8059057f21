"""The facts of a launch, together with what only `doctor`'s own checks need."""

from collections.abc import Collection

from dsv4_patch.checkpoint import Checkpoint
from dsv4_patch.launch.release import InstalledRelease
from dsv4_patch.launch.shell.facts import ScriptFacts
from dsv4_patch.launch.shell.serve_command import Launch
from dsv4_patch.overlay.overlay import Overlay
from dsv4_patch.tools.doctor.card import Card


class DoctorFacts(ScriptFacts):
    def __init__(
        self,
        options: Launch,
        release: InstalledRelease,
        overlay: Overlay,
        checkpoint: Checkpoint,
        found_card: Card | None,
        card_gib: float | None,
        script_variables: Collection[str],
    ) -> None:
        """`card_gib` is --card-memory. `script_variables` are those that the script reads."""
        family = found_card.family if found_card else None
        super().__init__(options, release, overlay, checkpoint, family)
        self.found_card = found_card
        self.card_gib = card_gib
        self.script_variables = script_variables
