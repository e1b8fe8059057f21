"""Choosing patches, and what a starting server is told."""

import re
import sys
import weakref
from importlib import import_module

import pytest

from dsv4_patch.overlay import Guards, matching
from dsv4_patch.overlay.discovery import discover, discover_or_stand_in
from dsv4_patch.overlay.evidence import Evidence, has
from dsv4_patch.overlay.seams import Symbol
from dsv4_patch.overlay.settings import ENABLE, SKIP, SettingsError
from dsv4_patch.overlay.start_up import (
    LAUNCH_CHECK,
    Refusal,
    check_the_checker,
    guard,
    problems,
    summary,
)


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


def test_a_refusal_says_that_the_build_is_unknown_what_the_fault_is_and_each_way_on(toy):
    toy.wrapping()
    drift(toy)
    toy.start()
    with pytest.raises(Refusal) as refusal:
        problems(toy.overlay, "v4")
    parts = ("build is unknown", "it hangs.", "Upgrade", "docs/support.md", "status --json", SKIP)
    assert re.search(".*".join(parts), str(refusal.value))


def test_a_refusal_gives_the_fault_of_each_patch_that_shares_a_cause(toy):
    toy.wrapping()
    toy.wrapping(name="other")
    drift(toy)
    toy.start()
    with pytest.raises(Refusal, match=r"Without fix: it hangs\. Without other: it hangs"):
        problems(toy.overlay, "v4")


def test_if_the_whole_engine_is_unknown_one_skip_value_keeps_the_front_end(toy):
    for index in range(9):
        toy.wrapping(f"vllm.engine:lost_{index}", name=f"fix-{index}").area = "model"
    toy.wrapping(name="parser").area = "frontend"
    toy.start()
    with pytest.raises(Refusal, match=f"not in place either: fix-5, .* {SKIP}=engine$"):
        problems(toy.overlay, "v4")
    toy.start(**{SKIP: "engine"})
    assert (problems(toy.overlay, "v4"), import_module("vllm.engine").step()) == (
        [],
        "stock parser",
    )


def test_asking_for_a_group_that_the_build_cannot_have_is_a_warning(toy):
    too_new = Evidence("it is too new", has("vllm.engine"))
    toy.wrapping(unsupported_if=(too_new,))
    toy.wrapping(name="quick", opt_in_group="fast", unsupported_if=(too_new,))
    toy.start()
    assert problems(toy.overlay, "v4") == []
    toy.start(**{ENABLE: "fast"})
    (warning,) = problems(toy.overlay, "v4")
    assert "quick is unsupported: it is too new" in warning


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


def test_a_started_server_keeps_no_syntax_tree(toy):
    toy.wrapping("vllm.moved:step | vllm.engine:step")
    toy.start()
    import_module("vllm.engine")
    tree = weakref.ref(toy.overlay.upstream.definitions(Symbol.parse("vllm.engine"))[0])
    guard(toy.overlay, "v4")
    assert tree() is None
    assert toy.verdict().startswith("applied")


def test_an_unverified_patch_stops_the_server_if_it_guards_correctness(toy):
    toy.wrapping()
    toy.wrapping(name="quick", guards=Guards.SPEED)
    toy.accept(verified=False)
    toy.start()
    with pytest.raises(Refusal, match=f"fix is unverified: .* {SKIP}=fix$"):
        problems(toy.overlay, "v4")
    toy.start(**{SKIP: "fix", ENABLE: "quick"})
    (warning,) = problems(toy.overlay, "v4")
    assert "quick is unverified" in warning


def test_without_wrapt_the_cause_is_named_once_before_any_target_is_imported(toy, monkeypatch):
    toy.wrapping()
    toy.wrapping(name="other")
    monkeypatch.setitem(sys.modules, "wrapt", None)
    toy.start()
    assert problems(toy.overlay, "llama") == []
    with pytest.raises(Refusal, match=f"fix and 1 more .* install wrapt. .* {SKIP}=fix,other$"):
        problems(toy.overlay, "v4")


def test_a_bug_in_matching_stops_only_an_affected_server(toy, monkeypatch):
    toy.wrapping()
    toy.start()
    monkeypatch.setattr(matching, "fingerprints", lambda *_: 1 / 0)
    assert problems(toy.overlay, "llama") == []
    with pytest.raises(Refusal, match="fix is drifted: checking its targets failed: ZeroDivision"):
        problems(toy.overlay, "v4")


def test_a_patch_that_fails_after_the_check_stops_each_import_of_its_target(toy):
    toy.patch().replaces("vllm.engine:step")(lambda _: 1 / 0)
    toy.start()
    assert guard(toy.overlay, "v4") == []
    for _ in range(2):
        with pytest.raises(Refusal, match="fix is drifted: applying it"):
            import_module("vllm.engine")
    guard(toy.overlay, "llama")
    assert import_module("vllm.engine").step() == "stock"


def test_the_check_patches_a_target_that_was_imported_behind_the_hooks_back(toy):
    toy.wrapping()
    engine = import_module("vllm.engine")
    toy.start()
    guard(toy.overlay, "v4")
    assert engine.step() == "stock fix"


@pytest.mark.parametrize(
    ("module", "expected", "name", "cause"),
    [
        ("fix", ["fix"], "fix", "vllm_extras.fix cannot be loaded: ModuleNotFoundError"),
        ("area.__init__", ["fix"], "fix", "vllm_extras.area cannot be loaded"),
        ("fix", [], "vllm_extras.fix", "vllm_extras.fix cannot be loaded"),
        ("_helper", ["fix"], "fix", "its file is missing"),
    ],
    ids=["file", "folder", "not in the lock", "lost file"],
)
def test_a_patch_that_cannot_be_loaded_stops_the_overlays_servers(
    toy, module, expected, name, cause
):
    toy.write("vllm_extras.__init__", "")
    toy.write(f"vllm_extras.{module}", "import a_missing_package")
    toy.write(
        "vllm_extras.sound",
        """
        from dsv4_patch.overlay import Patch
        texts = dict.fromkeys(("symptom", "upstream", "delete_when"), "")
        patch = Patch("sound", releases={}, affects="v4".__eq__, **texts)
        """,
    )
    toy.patches = discover_or_stand_in(["sound", *expected], "vllm_extras")
    toy.start()
    assert problems(toy.overlay, "llama") == []
    with pytest.raises(Refusal, match=f"{name} is drifted: {cause}.* {SKIP}={name}$"):
        problems(toy.overlay, "v4")
    toy.start(**{SKIP: name})
    assert problems(toy.overlay, "v4") == []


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
