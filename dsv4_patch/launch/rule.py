"""How a launch rule is declared, found and run."""

import importlib
import pkgutil
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from enum import Enum
from functools import cache
from typing import Any

from dsv4_patch.launch.facts import LaunchFacts
from dsv4_patch.launch.finding import Finding, warning
from dsv4_patch.launch.options import Unresolved
from dsv4_patch.overlay.declaration import Patch
from dsv4_patch.overlay.matching import is_meant_for
from dsv4_patch.overlay.seams import Seam

# The areas of a rule that compares the flags with the checkpoint.
LAUNCH_OR_CHECKPOINT = ("launch", "checkpoint")

# Takes LaunchFacts, or the subclass that the rule's only caller has.
Check = Callable[[Any], Iterable[Finding]]
# Says whether a launch is of the model that a rule is for. None means that it may be V4.
ModelTest = Callable[[LaunchFacts], bool | None]


def any_model(facts: LaunchFacts) -> bool:
    return True


def v4(facts: LaunchFacts) -> bool | None:
    return facts.is_v4


def v4_checkpoint(facts: LaunchFacts) -> bool:
    """Whether the model is V4 and its config.json can be read."""
    return bool(facts.config and facts.is_v4)


class Stage(Enum):
    """When a starting server runs a rule."""

    # Before vllm reads the model's config, for a launch that would fail there with a traceback.
    # Such a rule may run again afterwards, so it should yield only errors.
    ARGUMENTS = "arguments"
    # After vllm has built its whole config.
    CONFIG = "config"


class RuleFailed(Exception):
    """A rule raised an exception, which is a bug in the rule."""


@dataclass(frozen=True)
class Rule:
    """One check of a launch. `rule` describes the fields."""

    check: Check
    model: ModelTest
    enforced_by: str | None
    stage: Stage
    holds_without_patch: bool
    needed_with: str | None
    not_needed_with: str | None
    areas: tuple[str, ...]

    @property
    def name(self) -> str:
        return self.check.__name__

    def belongs_to(self, patch: Patch) -> bool:
        return self.enforced_by is not None and self.enforced_by in (patch.name, patch.opt_in_group)

    def findings(self, facts: LaunchFacts) -> Iterator[Finding]:
        """Runs the rule. If it needs a value that is unknown, it ends there and says nothing."""
        try:
            is_its_model = self.model(facts)
            if is_its_model is not False and self._is_for_this_install(facts):
                for found in self.check(facts):
                    yield self._with_doubts(found, facts, is_model_known=bool(is_its_model))
        except Unresolved:
            return
        # Upstream's source does not parse, which the caller reports as that.
        except SyntaxError:
            raise
        except Exception as error:
            raise RuleFailed(
                f"the check {self.name} failed with {error!r}. That is a bug in dsv4-patch, "
                "and not a mistake in the launch"
            ) from error

    def _is_for_this_install(self, facts: LaunchFacts) -> bool:
        upstream = facts.release.upstream
        if self.needed_with and not upstream.find(Seam.parse(self.needed_with)):
            return False
        if self.not_needed_with and upstream.find(Seam.parse(self.not_needed_with)):
            return False
        if self.enforced_by is None:
            return True
        patches = filter(self.belongs_to, facts.overlay.patches)
        if self.holds_without_patch:
            return any(is_meant_for(each, upstream) for each in patches)
        return any(map(facts.overlay.fits, patches))

    @staticmethod
    def _with_doubts(found: Finding, facts: LaunchFacts, is_model_known: bool) -> Finding:
        """Turns a finding into a warning if something unknown may make it untrue."""
        if found.is_about_absence and (gaps := " or ".join(facts.options.gaps)):
            found = warning(f"unless {gaps} sets it: {found.cause}", found.fix)
        if not is_model_known:
            found = warning(f"if the model is DeepSeek-V4: {found.cause}", found.fix)
        return found


def rule(
    model: ModelTest = any_model,
    *,
    enforced_by: str | None = None,
    stage: Stage = Stage.CONFIG,
    holds_without_patch: bool = False,
    needed_with: str | None = "vllm_ascend",
    not_needed_with: str | None = None,
    areas: tuple[str, ...] = ("launch",),
) -> Callable[[Check], Rule]:
    """Decorates a function that takes LaunchFacts and yields findings.

    Keep each rule to one question, so that an unknown value leaves out only the rules that need it.

    `doctor` runs every rule. A starting server runs only those that name a patch, or an opt-in
    group, in `enforced_by`: it logs their warnings and stops on their errors. Name one only if the
    rule is certain, since it must never stop a launch that works. Name none for advice, for an
    estimate, or for an error that upstream reports itself.

    Skipping the patch skips its rules. `holds_without_patch` says that the problem remains even
    so, and that `doctor` should still report it.

    A rule is for the releases that need its patch, that have the symbol `needed_with` and that lack
    `not_needed_with`. `doctor` shows its findings under the first of `areas` that was asked for.
    """
    return lambda check: Rule(
        check, model, enforced_by, stage, holds_without_patch, needed_with, not_needed_with, areas
    )


@cache
def discover_rules(package: str = "dsv4_patch.launch") -> tuple[Rule, ...]:
    """Finds the rules in a package's `rules/` folder and, if it has one, its `rc3/` folder."""
    present = _modules_in(package)
    folders = (each for each in (f"{package}.rules", f"{package}.rc3") if each in present)
    modules = (importlib.import_module(name) for folder in folders for name in _modules_in(folder))
    values = (value for module in modules for value in vars(module).values())
    return tuple(dict.fromkeys(value for value in values if isinstance(value, Rule)))


def _modules_in(package: str) -> list[str]:
    folders = importlib.import_module(package).__path__
    return [each.name for each in pkgutil.iter_modules(folders, f"{package}.")]
