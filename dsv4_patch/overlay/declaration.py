"""How a patch is declared. A declaration can be read without importing vllm."""

import functools
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field
from enum import Enum
from typing import Any, NamedTuple, TypeVar

from dsv4_patch.overlay.instances import InstanceEdit
from dsv4_patch.overlay.wrappers import wrap

Function = TypeVar("Function", bound=Callable[..., Any])


class Guards(Enum):
    """What is lost without the patch, which decides what happens when it cannot apply."""

    CORRECTNESS = "correctness"
    SPEED = "speed"


class Symbol(NamedTuple):
    """A name in upstream: `package.module:Class.attribute`, or just a module."""

    module: str
    path: tuple[str, ...]

    @classmethod
    def parse(cls, text: str) -> "Symbol":
        module, _, path = text.partition(":")
        return cls(module, tuple(path.split(".")) if path else ())

    def __str__(self) -> str:
        return f"{self.module}:{'.'.join(self.path)}" if self.path else self.module


class Seam(NamedTuple):
    """A symbol that releases keep in different places, joined by ` | `. The first found is used."""

    places: tuple[Symbol, ...]
    # Some supported releases have the symbol in none of these places.
    is_optional: bool = False

    @classmethod
    def parse(cls, text: str, is_optional: bool = False) -> "Seam":
        return cls(tuple(map(Symbol.parse, text.split(" | "))), is_optional)

    def __str__(self) -> str:
        return " or ".join(map(str, self.places))


def member(places: str, name: str) -> str:
    """Names an attribute of a class, in each place where releases keep that class."""
    return " | ".join(f"{place}.{name}" for place in places.split(" | "))


@dataclass(frozen=True, eq=False)
class Edit:
    """One change to an upstream symbol, or to an entry of an upstream registry."""

    seam: Seam
    # One of the seam's places. The edit is made only on a release that keeps the symbol there.
    target: Symbol
    # Takes the current value, and returns the new one.
    make: Callable[[Any], Any]
    # The edit is to this entry of the dict at `target`.
    key: str | None = None
    # A vllm-ascend module that patches the same symbol as it is imported.
    after: str | None = None


@dataclass(eq=False)
class Patch:
    """One fix or feature: what it is for, and which upstream symbols it edits and relies on."""

    name: str
    _: KW_ONLY
    symptom: str
    # Version specifiers by distribution. They only inform messages: the source decides.
    releases: dict[str, str]
    upstream: str
    delete_when: str
    # Given a VllmConfig: is this a server that must not go without the patch?
    affects: Callable[[Any], bool]
    guards: Guards = Guards.CORRECTNESS
    # Naming a group makes the patch opt-in.
    opt_in_group: str | None = None
    # The patch is not needed if this symbol is absent, since upstream then lacks the feature.
    needed_with: str | None = None
    # The patch is not needed if this symbol is present, since upstream then has the fix.
    not_needed_with: str | None = None
    # This patch stays off unless all of these are on.
    builds_on: tuple[str, ...] = ()
    # The patch passes our variables on to workers, so SKIP=all leaves it on.
    carries_settings: bool = False
    # Set by discovery, on the placeholder for a patch that cannot be loaded.
    load_error: str | None = None
    # The patch changes the values that a prompt leaves in the KV cache. An engine that has it must
    # not exchange KV with one that does not.
    changes_kv: bool = False

    # The patch's folder, whose name is also a group.
    area: str = field(default="", init=False)
    needs_wrapt: bool = field(default=False, init=False)
    edits: list[Edit] = field(default_factory=list, init=False)
    instance_edits: list[InstanceEdit] = field(default_factory=list, init=False)
    pinned: list[Seam] = field(default_factory=list, init=False)
    interfaces: dict[Seam, tuple[str, ...]] = field(default_factory=dict, init=False)

    @property
    def names(self) -> set[str]:
        """Every name that selects the patch in the ENABLE and SKIP variables."""
        groups = () if self.carries_settings else (self.area, self.opt_in_group, "all")
        return {name for name in (self.name, *groups) if name}

    def assumes(self, *symbols: str, optional: bool = False) -> None:
        """Pins upstream code that the patch relies on. Like a target, it must match the lock."""
        self.pinned += (Seam.parse(symbol, optional) for symbol in symbols)

    def uses(self, symbol: str, *parameters: str) -> None:
        """Requires that a symbol exists and takes these parameters. Its body may change."""
        self.interfaces[Seam.parse(symbol)] = parameters

    def replaces(
        self, symbol: str, *, after: str | None = None, pinned: bool = True, optional: bool = False
    ) -> Callable[[Function], Function]:
        """Decorates `make(original)`, which returns a plain function or a subclass.

        Use this for whatever torch.compile may trace or pickle may carry. `pinned=False` is for a
        patch that does not depend on the target's body.
        """

        def declare(make: Function) -> Function:
            seam = Seam.parse(symbol, optional)
            self.edits += (Edit(seam, place, make, after=after) for place in seam.places)
            if pinned:
                self.pinned.append(seam)
            else:
                self.interfaces.setdefault(seam, ())
            if after and pinned:
                self.assumes(after)
            return make

        return declare

    def wraps(
        self, symbol: str, *, after: str | None = None, pinned: bool = True, optional: bool = False
    ) -> Callable[[Function], Function]:
        """Decorates `wrapper(original, *args, **kwargs)`. A method's `self` is among the args.

        For host-side code only: torch.compile silently skips these wrappers.
        """

        def declare(wrapper: Function) -> Function:
            self.needs_wrapt = True
            replace = self.replaces(symbol, after=after, pinned=pinned, optional=optional)
            replace(lambda original: wrap(original, wrapper))
            return wrapper

        return declare

    def wraps_actor_method(
        self, symbol: str, *, after: str | None = None
    ) -> Callable[[Function], Function]:
        """Wraps a method like `wraps`, but with a plain function and without pinning its body.

        Use this for a class that Ray may pickle, since pickling silently drops a wrapt wrapper.
        """

        def declare(wrapper: Function) -> Function:
            def make(original: Any) -> Any:
                @functools.wraps(original)
                def method(*args: Any, **kwargs: Any) -> Any:
                    return wrapper(original, *args, **kwargs)

                return method

            self.replaces(symbol, after=after, pinned=False)(make)
            return wrapper

        return declare

    def edits_instances(
        self, owner: str, attribute: str, *, optional: bool = False
    ) -> InstanceEdit:
        """Declares an attribute that the patch changes on live objects of the class `owner`.

        `owner` is only shown to people. With `optional`, objects that lack the attribute are left
        alone.
        """
        edit = InstanceEdit(owner, attribute, optional)
        self.instance_edits.append(edit)
        return edit

    def registers(self, table: str, key: str, entry: object) -> None:
        """Adds an entry to the dict behind one of upstream's registries."""
        target = Symbol.parse(table)
        self.edits.append(Edit(Seam((target,)), target, lambda _: entry, key=key))
