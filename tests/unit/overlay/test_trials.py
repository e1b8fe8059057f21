"""Probes, and checks that a patch has taken effect."""

from importlib import import_module

import pytest

from dsv4_patch.overlay import Guards, Moment
from dsv4_patch.overlay.agreement import patch_set, states_in, states_of_server
from dsv4_patch.overlay.start_up import Refusal, guard_with_trials
from dsv4_patch.overlay.trials import bypass

FAULTY = "def step():\n    return -1\ndef serve():\n    return step()"


def start_up(toy, config="v4", live=None):
    guard_with_trials(toy.overlay, config, Moment.ENGINE_STARTED, live)


@pytest.fixture
def probed(toy):
    """A patch that makes `step` positive, and the results that its probe has seen."""
    toy.write("vllm.engine", FAULTY)
    patch, seen = toy.patch(), []
    patch.wraps("vllm.engine:step")(lambda stock: abs(stock()))
    toy.accept()

    @patch.probes(Moment.ENGINE_STARTED)
    def probe(_):
        seen.append(import_module("vllm.engine").serve())
        return "it is negative" if seen[-1] < 0 else None

    def on(source):
        toy.write("vllm.engine", source)
        toy.start()
        return import_module("vllm.engine"), seen

    return on


def test_tested_code_needs_no_probe(toy, probed):
    engine, seen = probed(FAULTY)
    start_up(toy)
    assert (engine.serve(), seen) == (1, [])


def test_on_other_code_the_probe_shows_the_fault_and_then_the_cure(toy, probed):
    engine, seen = probed(FAULTY.replace("-1", "-2"))
    assert toy.verdict() == "applied: it waits for its probe at start-up"
    ours = engine.step
    start_up(toy)
    assert (seen, toy.verdict()) == ([-2, 2], "applied: its probe has passed")
    assert engine.step is ours


def test_a_probe_that_finds_no_fault_takes_the_patch_off_in_its_own_process(toy, probed):
    engine, _ = probed(FAULTY.replace("-1", "2"))
    as_the_ranks_compare = patch_set(toy.overlay)
    start_up(toy)
    assert toy.verdict() == "not-needed: its probe finds no fault"
    assert not hasattr(engine.step, "__wrapped__")
    assert patch_set(toy.overlay) == as_the_ranks_compare
    assert states_of_server([{"fix": "applied"}, states_in(toy.overlay)]) == {"fix": "not-needed"}


@pytest.mark.parametrize(
    ("serve", "said"),
    [("-3", "its probe fails even with the patch: it is negative"), ("1 / 0", "ZeroDivisionError")],
)
def test_a_probe_that_shows_no_cure_stops_only_an_affected_server(toy, probed, serve, said):
    probed(f"def step():\n    return -3\ndef serve():\n    return {serve}")
    start_up(toy, "llama")
    with pytest.raises(Refusal, match=f"this build is unknown.* fix is drifted: .*{said}"):
        start_up(toy)


def test_a_probe_cannot_stand_in_for_a_missing_target(toy, probed):
    probed("def serve():\n    return 1")
    assert toy.verdict() == "drifted: vllm.engine:step is missing"


def test_a_probe_of_part_of_a_patch_never_finds_it_not_needed(toy, probed):
    toy.patches[0].probes(Moment.ENGINE_STARTED, is_whole_fault=False)(toy.patches[0].probe.observe)
    _, seen = probed(FAULTY.replace("-1", "2"))
    start_up(toy)
    assert (seen, toy.verdict()) == ([2], "applied: its probe has passed")


def test_a_probe_runs_without_instance_edits_too_and_keeps_other_patches_on(toy):
    class Scratch:
        value = "stock"

    patch, seen = toy.wrapping(), []
    toy.wrapping(name="outer")
    edit = patch.edits_instances("Scratch", "value")
    toy.accept(verified=False)
    toy.lock["outer"] = toy.known_fits(toy.patches[1])

    @patch.probes(Moment.ENGINE_STARTED)
    def probe(_):
        edit.replace(scratch := Scratch(), "ours")
        seen.append((scratch.value, import_module("vllm.engine").step()))
        return "it is stock" if scratch.value == "stock" else None

    toy.start()
    import_module("vllm.engine")
    start_up(toy)
    assert seen == [("stock", "stock outer"), ("ours", "stock fix outer")]


@pytest.mark.parametrize("guards", Guards)
def test_a_wrapper_that_upstream_never_calls_has_not_taken_effect(toy, guards, caplog):
    patch = toy.patch(guards=guards)
    patch.wraps("vllm.engine:step", pinned=False, runs_before=Moment.ENGINE_STARTED)(print)
    toy.start()
    import_module("vllm.engine")
    said = "fix is drifted: it has not taken effect: upstream has not called vllm.engine:step"
    if guards is Guards.CORRECTNESS:
        with pytest.raises(Refusal, match=said):
            start_up(toy)
    else:
        start_up(toy)
        assert said in caplog.text


def test_a_wrapper_that_upstream_has_called_has_taken_effect(toy):
    toy.patch().wraps("vllm.engine:step", pinned=False, runs_before=Moment.ENGINE_STARTED)(id)
    toy.start()
    import_module("vllm.engine").step()
    start_up(toy)
    assert toy.verdict().startswith("applied")


RUNNERS = """
    class Runner:
        def step(self): ...
    class Inherits(Runner): ...
    class CallsSuper(Runner):
        def step(self): super().step()
    class Overrides(CallsSuper):
        def step(self): ...
    class Unrelated:
        def step(self): ...
"""


@pytest.mark.parametrize(
    ("name", "said"),
    [
        ("Runner", None),
        ("Inherits", None),
        ("CallsSuper", None),
        ("Overrides", "Overrides has its own step, which skips the patched one"),
        (
            "Unrelated",
            "this server uses vllm.engine.Unrelated, which does not have the patched step",
        ),
    ],
)
def test_whether_a_live_object_reaches_an_edited_method(toy, name, said):
    toy.write("vllm.engine", RUNNERS)
    instance = getattr(import_module("vllm.engine"), name)()
    assert bypass(instance, "vllm.moved:Runner.step | vllm.engine:Runner.step") == said
