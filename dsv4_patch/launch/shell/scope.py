"""A shell's variables at one point of a script."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import takewhile

from dsv4_patch.launch.shell.unknown import unknown


@dataclass
class Scope:
    inherited: Mapping[str, str]
    # $1, $2 and so on. None means unknown: another script may pass some that we were not given.
    arguments: Sequence[str] | None
    # A plain variable is an array of one. An unset one is empty.
    assigned: dict[str, tuple[str, ...]] = field(default_factory=dict)
    exported: set[str] = field(default_factory=set)
    exports_all: bool = False
    # Sourced files that could not be read, and so may set anything.
    unread: tuple[str, ...] = ()

    def look_up(self, name: str) -> tuple[str, ...] | None:
        """A variable's values, or None if they are unknown."""
        if name in ("@", "*"):
            return None if self.arguments is None else tuple(self.arguments)
        if name.isdecimal() and int(name) and self.arguments is not None:
            return tuple(self.arguments[int(name) - 1 : int(name)])
        if name in self.assigned:
            return self.assigned[name]
        return (self.inherited[name],) if name in self.inherited else None

    def assign(self, name: str, *values: str) -> None:
        if self.exports_all or (name in self.inherited and name not in self.assigned):
            self.exported.add(name)
        self.assigned[name] = values

    def passed_on(self) -> dict[str, str]:
        """The variables that the script itself sets and exports."""
        return {k: v[0] for k, v in self.assigned.items() if v and k in self.exported}

    def copy(self) -> "Scope":
        return replace(self, assigned=dict(self.assigned), exported=set(self.exported))

    def merge(self, branches: Sequence["Scope"]) -> None:
        """Takes over the variables of branches, any one of which may have run."""
        for name in {name for branch in branches for name in branch.assigned}:
            first, *others = (branch.look_up(name) for branch in branches)
            if first is not None and all(each == first for each in others):
                self.assigned[name] = first
            else:
                # An array that some branches add to keeps the words that all have.
                columns = zip(*(each or () for each in (first, *others)), strict=False)
                shared = (same[0] for same in takewhile(lambda it: len(set(it)) == 1, columns))
                self.assigned[name] = (*shared, unknown(f"${name}"))
        self.exported.update(*(branch.exported for branch in branches))
        self.unread = tuple(dict.fromkeys(each for branch in branches for each in branch.unread))
        if any(branch.arguments != self.arguments for branch in branches):
            self.arguments = None
