"""How a patch is declared. A declaration can be read without importing vllm."""

import functools
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field
from enum import Enum
from typing import Any, TypeVar

from dsv4_patch.overlay.evidence import Evidence, Has
from dsv4_patch.overlay.instances import InstanceEdit
from dsv4_patch.overlay.seams import Seam, Symbol
from dsv4_patch.overlay.trials import Moment, Observe, Probe, Trial
from dsv4_patch.overlay.wrappers import wrap

Function = TypeVar("Function", bound=Callable[..., Any])

V4 = "DeepSeek-V4"
# The group of all the patches except the front end's and the overlay's own.
ENGINE_GROUP = "engine"


class Guards(Enum):
    """What is lost without the patch, which decides what happens when it cannot apply."""

    CORRECTNESS = "correctness"
    SPEED = "speed"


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
    # Version specifiers by distribution. The patch is not needed if one of these is not installed.
    # The versions only inform messages: the source decides.
    releases: dict[str, str]
    upstream: str
    delete_when: str
    # Given a VllmConfig: is this a server that must not go without the patch?
    affects: Callable[[Any], bool]
    model: str = V4
    guards: Guards = Guards.CORRECTNESS
    # Naming a group makes the patch opt-in.
    opt_in_group: str | None = None
    # Any of these shows that the build has the fix, or does not have the faulty code.
    not_needed_if: tuple[Evidence, ...] = ()
    # Any of these shows that the build cannot have the feature that the patch is for.
    unsupported_if: tuple[Evidence, ...] = ()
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
    statements: list[Has] = field(default_factory=list, init=False)
    effect_checks: list[Trial] = field(default_factory=list, init=False)
    probe: Probe | None = field(default=None, init=False)

    @property
    def evidence(self) -> str:
        """How the patch fits a build that it has not been tested on."""
        if self.probe:
            return "probe"
        return "fingerprint" if self.pinned else "construction"

    @property
    def is_in_the_engine(self) -> bool:
        return self.area not in ("", "frontend")

    @property
    def names(self) -> set[str]:
        """Every name that selects the patch in the ENABLE and SKIP variables."""
        engine = ENGINE_GROUP if self.is_in_the_engine else None
        groups = () if self.carries_settings else (self.area, self.opt_in_group, engine, "all")
        return {name for name in (self.name, *groups) if name}

    def assumes(self, *symbols: str, optional: bool = False) -> None:
        """Pins upstream code that the patch relies on. Like a target, it must match the lock."""
        self.pinned += (Seam.parse(symbol, optional) for symbol in symbols)

    def uses(self, symbol: str, *parameters: str) -> None:
        """Requires that a symbol exists and takes these parameters. Its body may change."""
        self.interfaces[Seam.parse(symbol)] = parameters

    def relies_on(self, symbol: str, *forms: str, optional: bool = False) -> None:
        """Requires that a symbol or a module holds a statement, in one of these forms.

        The code around that statement may change. See `statements` for how to write a form. With
        `optional`, a build may lack the symbol.
        """
        self.statements.append(Has(Seam.parse(symbol, optional), forms))

    def checks_effect(self, moment: Moment) -> Callable[[Observe], Observe]:
        """Decorates a function that says why the patch has not taken effect, or returns None."""

        def declare(observe: Observe) -> Observe:
            self.effect_checks.append(Trial(moment, observe))
            return observe

        return declare

    def probes(
        self, moment: Moment, *, is_whole_fault: bool = True
    ) -> Callable[[Observe], Observe]:
        """Decorates a small run on the host that describes the fault if it shows, or returns None.

        It runs unless the patch's pins match code that has been tested: first without the patch,
        and then with it. A patch that does more than the probe can see passes
        `is_whole_fault=False`. Its probe runs only with the patch, and never finds it not needed.
        """

        def declare(observe: Observe) -> Observe:
            self.probe = Probe(moment, observe, is_whole_fault)
            return observe

        return declare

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
        self,
        symbol: str,
        *,
        after: str | None = None,
        pinned: bool = True,
        optional: bool = False,
        runs_before: Moment | None = None,
    ) -> Callable[[Function], Function]:
        """Decorates `wrapper(original, *args, **kwargs)`. A method's `self` is among the args.

        For host-side code only: torch.compile silently skips these wrappers. With `runs_before`,
        the patch has not taken effect unless upstream has called the wrapper by that moment.
        """

        def declare(wrapper: Function) -> Function:
            self.needs_wrapt = True
            replace = self.replaces(symbol, after=after, pinned=pinned, optional=optional)
            watched = self._expect_a_call(symbol, wrapper, runs_before) if runs_before else wrapper
            replace(lambda original: wrap(original, watched))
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

    def registers(self, table: str, key: str, entry: object, *, after: str | None = None) -> None:
        """Adds an entry to the dict behind one of upstream's registries."""
        target = Symbol.parse(table)
        self.edits.append(Edit(Seam((target,)), target, lambda _: entry, key, after))

    def _expect_a_call(
        self, symbol: str, wrapper: Callable[..., Any], moment: Moment
    ) -> Callable[..., Any]:
        problem: str | None = f"upstream has not called {Seam.parse(symbol)}"

        def watched(*args: Any, **kwargs: Any) -> Any:
            nonlocal problem
            problem = None
            return wrapper(*args, **kwargs)

        self.checks_effect(moment)(lambda _: problem)
        return watched
