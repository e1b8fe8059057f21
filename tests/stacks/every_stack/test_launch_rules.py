"""`doctor` against the start-up check, and against each release's real parser and config."""

import json
import os
import shlex
import shutil
from functools import cache
from pathlib import Path

import pytest
from packaging.specifiers import SpecifierSet

from devkit.server import FORK, PREFIX_CACHE
from devkit.stacks import stack_sources
from dsv4_patch.checkpoint import Checkpoint
from dsv4_patch.launch.rule import discover_rules
from dsv4_patch.launch.shell.facts import ScriptFacts
from dsv4_patch.launch.shell.interpreter import Script
from dsv4_patch.launch.shell.serve_command import Launch
from dsv4_patch.overlay.process import load_overlay
from dsv4_patch.overlay.source import Upstream
from dsv4_patch.tools.doctor import AREAS
from dsv4_patch.tools.doctor.diagnosis import Doctor, Question
from support.doctor import doctor_for
from support.launch_cases import DOCTOR_ONLY, ENFORCED, UPSTREAM_DECIDES, write_checkpoints
from support.launching import PATCHED, execute

pytestmark = pytest.mark.releases(">=0.13.0rc3")

ENFORCED_RULES = {rule.name: rule for rule in discover_rules() if rule.enforced_by}


class Launches:
    """Runs cases on one stack, through `doctor` or through the real vllm."""

    def __init__(self, stack, folder):
        self.stack, self.folder = stack, folder
        self.release = doctor_for(stack.name).release
        self.overlay = load_overlay(PATCHED | PREFIX_CACHE, self.release.upstream)
        self.diagnose = cache(self._diagnose)
        write_checkpoints(folder)

    def is_broken(self, case):
        rule = ENFORCED_RULES.get(case.rule)
        if rule and not rule.holds_without_patch and not self.has_its_patch(case):
            return False
        return self.stack.name in SpecifierSet(case.releases, prereleases=True)

    def variables(self, case):
        return dict(each.split("=") for each in case.variables.split())

    def words(self, case):
        return [str(self.folder / case.model), *shlex.split(case.flags)]

    def package(self, case):
        """A view of vllm_ascend without the case's missing files."""
        view = self.folder / case.rule / "vllm_ascend"
        if not view.exists():
            ignore = shutil.ignore_patterns("__pycache__", *case.missing)
            stock = stack_sources(self.stack.name)["vllm_ascend"]
            shutil.copytree(stock, view, ignore=ignore, copy_function=os.symlink)
        return view

    def question(self, case):
        variables = PATCHED | self.variables(case)
        script = Script.of_command(["vllm", "serve", *self.words(case)], variables)
        # The checks of the install are slow, so they run only for a case that changes it.
        areas = AREAS if case.missing or case.card != "A2" else ("checkpoint", "launch")
        return Question(script, areas, soc=case.card)

    def _diagnose(self, case):
        doctor = doctor_for(self.stack.name)
        if case.missing:
            roots = stack_sources(self.stack.name) | {"vllm_ascend": self.package(case)}
            doctor = Doctor(Upstream(roots))
        return doctor.diagnose(self.question(case))

    def verdict(self, case):
        """`doctor`'s errors and warnings from the rules that a server enforces, by rule."""
        results = [each for each in self.diagnose(case) if each.rule in ENFORCED_RULES]
        return [
            {each.rule: str(each.finding) for each in results if each.finding.level == level}
            for level in ("error", "warning")
        ]

    def has_its_patch(self, case):
        patches = filter(self.overlay.fits, self.overlay.patches)
        return case.rule is None or any(map(ENFORCED_RULES[case.rule].belongs_to, patches))

    def start(self, cases):
        launches = [
            {
                "words": self.words(case),
                "variables": self.variables(case),
                "card": case.card,
                "package": str(self.package(case)) if case.missing else None,
            }
            for case in cases
        ]
        (self.folder / "launches.json").write_text(json.dumps(launches))
        script, image = Path(__file__).parent / "in_stack/launch_lines.py", self.stack.image
        execute(image, image.python, script, self.folder, **PATCHED | PREFIX_CACHE | FORK)
        outcomes = (self.folder / f"{index}.json" for index in range(len(cases)))
        return {
            case: json.loads(path.read_bytes()) for case, path in zip(cases, outcomes, strict=True)
        }


@pytest.fixture(scope="package")
def launches(stack, tmp_path_factory):
    return Launches(stack, tmp_path_factory.mktemp("launches"))


@pytest.fixture(scope="package")
def started(launches):
    # Each start takes time, and without the rule's patch it would show nothing.
    return launches.start((*filter(launches.has_its_patch, ENFORCED), *UPSTREAM_DECIDES))


def test_doctor_applies_each_rule_on_the_releases_that_need_it(launches):
    wrong = []
    for case in (each for each in (*ENFORCED, *DOCTOR_ONLY) if each.rule):
        said = [str(each.finding) for each in launches.diagnose(case) if each.rule == case.rule]
        if bool(said) != launches.is_broken(case) or not all(s.endswith(case.ends) for s in said):
            wrong.append((case, said))
    assert not wrong, "\n".join(map(str, wrong))


def test_doctor_and_the_start_up_check_give_the_same_verdict(launches, started):
    differences = [
        f"{case}\n  doctor: {verdict}\n  server: {started[case]}"
        for case in ENFORCED
        if case in started and not agree(case, verdict := launches.verdict(case), started[case])
    ]
    assert not differences, "\n".join(differences)


def agree(case, verdict, outcome):
    errors, warnings = verdict
    if outcome["refusal"]:
        # A server stops at the first patch that refuses it, so it may not name every error.
        named = set(outcome["refusal"].removeprefix("dsv4-patch: ").split("; and "))
        is_named = case.rule not in errors or errors[case.rule] in named
        return is_named and named <= set(errors.values())
    if outcome["failure"]:
        # Upstream has refused it, for example over a key that this release does not have.
        return case.may_fail_earlier or (
            case.rule is not None and case.rule not in errors | warnings
        )
    logged = {each.removeprefix("dsv4-patch: ") for each in outcome["warnings"]}
    return not errors and logged == set(warnings.values())


def test_a_script_needs_the_same_patches_as_its_real_config(launches, started):
    release, overlay, compared = launches.release, launches.overlay, 0
    patches = list(filter(overlay.fits, overlay.patches))
    for case, outcome in started.items():
        if outcome["needed"] is not None:
            (command,) = launches.question(case).script.commands
            launch = Launch(command, release.flags)
            facts = ScriptFacts(launch, release, overlay, Checkpoint(launch.model), case.card)
            for patch in patches:
                is_needed = patch.name in outcome["needed"]
                assert patch.affects(facts.vllm_config) == is_needed, (patch.name, case)
            compared += 1
    assert compared > 10


def test_an_error_is_reported_exactly_when_the_real_config_is_refused(launches, started):
    verdicts = {}
    for case in UPSTREAM_DECIDES:
        results = launches.diagnose(case)
        errors = [r.finding for r in results if (r.area, r.finding.level) == ("launch", "error")]
        if bool(errors) != bool(started[case]["failure"]):
            verdicts[case] = errors or started[case]["failure"]
    assert not verdicts


def test_the_flags_and_keys_found_in_the_source_are_the_real_ones(launches, started):
    release = launches.release
    flags = json.loads((launches.folder / "flags.json").read_bytes())
    assert flags.keys() <= release.flags.keys()
    assert len(release.flags) - len(flags) < 10
    for name, kind in flags.items():
        assert release.flags[name].is_switch == (kind == "switch"), name
        if release.flags[name].is_scalar:
            assert kind == "one", name
    keys_read = started[UPSTREAM_DECIDES[0]]["keys_read"]
    assert keys_read
    assert set(keys_read) <= release.keys
