"""The environment variables that choose patches."""

import difflib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from dsv4_patch.overlay.declaration import Patch

SWITCH = "VLLM_ASCEND_APPLY_DSV4_PATCH"
ENABLE = "VLLM_ASCEND_DSV4_ENABLE"
SKIP = "VLLM_ASCEND_DSV4_SKIP"


def is_switched_on(environment: Mapping[str, str]) -> bool:
    """Reads the main variable. dsv4_patch.pth repeats this test, to avoid an import."""
    return environment.get(SWITCH, "").strip().lower() in ("1", "true", "yes", "on")


def split_names(value: str) -> tuple[str, ...]:
    return tuple(value.replace(",", " ").split())


class SettingsError(ValueError):
    pass


@dataclass(frozen=True)
class Settings:
    switched_on: bool
    enabled: tuple[str, ...] = ()
    skipped: tuple[str, ...] = ()

    @classmethod
    def read(cls, environment: Mapping[str, str], patches: Sequence[Patch]) -> "Settings":
        known = sorted({"all"}.union(*(patch.names for patch in patches)))
        return cls(
            is_switched_on(environment),
            _names(ENABLE, environment, known),
            _names(SKIP, environment, known),
        )

    def asks_for(self, patch: Patch) -> bool:
        return not patch.names.isdisjoint(self.enabled)

    def why_off(self, patch: Patch) -> str | None:
        if not patch.names.isdisjoint(self.skipped):
            return f"skipped by {SKIP}"
        if patch.opt_in_group and not self.asks_for(patch):
            return f"opt-in: set {ENABLE}={patch.opt_in_group}"
        return None

    def also_skipping(self, names: Sequence[str]) -> str:
        return f"{SKIP}={','.join((*self.skipped, *names))}"


def _names(variable: str, environment: Mapping[str, str], known: list[str]) -> tuple[str, ...]:
    names = split_names(environment.get(variable, ""))
    for name in names:
        if name not in known:
            guess = "".join(
                f" Did you mean {nearest}?"
                for nearest in difflib.get_close_matches(name.lower(), known, n=1)
            )
            raise SettingsError(
                f"{variable} names {name!r}, which is no patch or group.{guess} "
                f"The names are: {', '.join(known)}"
            )
    return names
