"""What a patch says about itself. None of it needs vllm to be imported."""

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
    """Written `package.module:Class.attribute`, or without the colon for a whole module."""

    module: str
    path: tuple[str, ...]

    @classmethod
    def parse(cls, text: str) -> "Symbol":
        module, _, path = text.partition(":")
        return cls(module, tuple(path.split(".")) if path else ())

    def __str__(self) -> str:
        return f"{self.module}:{'.'.join(self.path)}" if self.path else self.module


class Seam(NamedTuple):
    """A symbol wherever releases keep it: the places are joined by ` | `, and the first wins."""

    places: tuple[Symbol, ...]
    # Some of the releases that the patch is for have none of them.
    is_optional: bool = False

    @classmethod
    def parse(cls, text: str, is_optional: bool = False) -> "Seam":
        return cls(tuple(map(Symbol.parse, text.split(" | "))), is_optional)

    def __str__(self) -> str:
        return " or ".join(map(str, self.places))


def member(places: str, name: str) -> str:
    """An attribute of a class that has moved."""
    return " | ".join(f"{place}.{name}" for place in places.split(" | "))


@dataclass(frozen=True, eq=False)
class Edit:
    seam: Seam
    # One of the seam's places. The edit is made only on a release that keeps the symbol there.
    target: Symbol
    # From what is there now to what should be.
    make: Callable[[Any], Any]
    # The edit is to this entry of the dict at `target`.
    key: str | None = None
    # A vllm-ascend module that patches the same symbol as it is imported.
    after: str | None = None


@dataclass(eq=False)
class Patch:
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
    # Upstream lacks the feature if this symbol is absent, and has the fix if that one is there.
    needed_with: str | None = None
    not_needed_with: str | None = None
    # Other patches, without any of which this one stays off.
    builds_on: tuple[str, ...] = ()
    # Its job is to pass the settings on, so it must work when they skip `all`.
    carries_settings: bool = False
    # Only discovery sets it, on the stand-in for a patch that cannot be loaded.
    load_error: str | None = None
    # With it, the same tokens leave other values in the KV cache, so engines that differ in it
    # must not exchange KV.
    changes_kv: bool = False

    # The folder that it was found in, which is a group too.
    area: str = field(default="", init=False)
    needs_wrapt: bool = field(default=False, init=False)
    edits: list[Edit] = field(default_factory=list, init=False)
    instance_edits: list[InstanceEdit] = field(default_factory=list, init=False)
    pinned: list[Seam] = field(default_factory=list, init=False)
    interfaces: dict[Seam, tuple[str, ...]] = field(default_factory=dict, init=False)

    @property
    def names(self) -> set[str]:
        """Every name that selects it in the ENABLE and SKIP variables."""
        groups = () if self.carries_settings else (self.area, self.opt_in_group, "all")
        return {name for name in (self.name, *groups) if name}

    def assumes(self, *symbols: str, optional: bool = False) -> None:
        """Upstream code that the patch relies on. It must match the lock, as its targets must."""
        self.pinned += (Seam.parse(symbol, optional) for symbol in symbols)

    def uses(self, symbol: str, *parameters: str) -> None:
        """An interface that must exist and take these parameters. Its body may change."""
        self.interfaces[Seam.parse(symbol)] = parameters

    def replaces(
        self, symbol: str, *, after: str | None = None, pinned: bool = True, optional: bool = False
    ) -> Callable[[Function], Function]:
        """Decorates `make(original)`, which returns a plain function or a subclass.

        Use this for whatever torch.compile may trace or pickle may carry. `pinned=False` is for a
        patch that is indifferent to the target's body.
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

        For host-side code only: torch.compile skips these wrappers without a word.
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
        """As `wraps`, for a class that Ray may pickle, which drops a wrapt wrapper without a word.

        The target's body is not pinned.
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
