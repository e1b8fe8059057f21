"""Choosing patches, and what a starting server is told."""

from importlib import import_module

import pytest

from dsv4_patch.overlay import Guards
from dsv4_patch.overlay.discovery import discover
from dsv4_patch.overlay.launch import LAUNCH_CHECK, Refusal, check_the_checker, problems, summary
from dsv4_patch.overlay.settings import ENABLE, SKIP, SettingsError


def drift(toy):
    toy.accept()
    toy.write("vllm.engine", "def step():\n    return 'new'")


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, "stock fix"),
        ({ENABLE: "fast"}, "stock fix extra"),
        ({ENABLE: " extra, ", SKIP: "fix"}, "stock extra"),
        ({ENABLE: "fast", SKIP: "all"}, "stock"),
    ],
)
def test_patches_are_chosen_by_name_or_group_and_skipping_wins(toy, variables, expected):
    toy.wrapping()
    toy.wrapping(name="extra", opt_in_group="fast")
    toy.start(**variables)
    assert import_module("vllm.engine").step() == expected


@pytest.mark.parametrize("variable", [ENABLE, SKIP])
def test_an_unknown_name_is_an_error_with_the_nearest(toy, variable):
    toy.wrapping(name="context-hang")
    with pytest.raises(SettingsError, match=f"{variable} names 'context_hang'.*mean context-hang"):
        toy.start(**{variable: "context_hang"})


def test_drift_stops_only_an_affected_server_and_names_the_way_out(toy):
    toy.wrapping()
    toy.wrapping(name="other")
    drift(toy)
    toy.start(**{SKIP: "other"})
    assert problems(toy.overlay, "llama") == []
    with pytest.raises(Refusal, match=f"fix is drifted: vllm.engine:step .* {SKIP}=other,fix$"):
        problems(toy.overlay, "v4")


def test_an_overwritten_patch_stops_the_server(toy):
    toy.wrapping()
    toy.start()
    import_module("vllm.engine").step = print
    with pytest.raises(Refusal, match="fix is overwritten"):
        problems(toy.overlay, "v4")


def test_a_drifted_speed_patch_only_warns_unless_it_was_asked_for(toy):
    toy.wrapping(guards=Guards.SPEED)
    drift(toy)
    toy.start()
    (warning,) = problems(toy.overlay, "v4")
    assert "fix is drifted" in warning
    toy.start(**{ENABLE: "fix"})
    with pytest.raises(Refusal):
        problems(toy.overlay, "v4")


def test_an_unverified_patch_warns(toy):
    toy.wrapping()
    toy.accept(verified=False)
    toy.start()
    (warning,) = problems(toy.overlay, "v4")
    assert "fix is unverified" in warning


def test_a_launch_check_that_cannot_be_hooked_in_stops_everything(toy):
    toy.wrapping(name=LAUNCH_CHECK)
    drift(toy)
    toy.start()
    with pytest.raises(Refusal, match=f"{SKIP}={LAUNCH_CHECK}"):
        check_the_checker(toy.overlay)


def test_the_summary_is_one_line(toy):
    toy.wrapping()
    toy.wrapping(name="extra", opt_in_group="fast")
    toy.start()
    import_module("vllm.engine")
    assert summary(toy.overlay) == "applied: fix; off: extra"


def test_a_name_declared_twice_names_its_first_owner(toy):
    toy.write("vllm_extras.__init__", "")
    for module in ("first", "second"):
        toy.write(f"vllm_extras.{module}", "from dsv4_patch.patches.launch_check import patch")
    with pytest.raises(ValueError, match=r"second declares launch-check, .* vllm_extras\.first"):
        discover("vllm_extras")


def test_a_patch_is_off_with_the_one_that_it_builds_on(toy):
    toy.wrapping()
    toy.wrapping(name="more", builds_on=("fix",))
    toy.start(**{SKIP: "fix"})
    assert import_module("vllm.engine").step() == "stock"
    assert toy.verdict(1) == "off: it builds on fix, which is not applied"


@pytest.mark.parametrize(("skipped", "expected"), [("all", "stock fix"), ("fix", "stock")])
def test_only_its_own_name_skips_the_patch_that_carries_the_settings(toy, skipped, expected):
    toy.wrapping(carries_settings=True)
    toy.start(**{SKIP: skipped})
    assert import_module("vllm.engine").step() == expected
