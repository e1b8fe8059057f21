import ast
from importlib import import_module

import pytest

from dsv4_patch.overlay.evidence import Evidence, NeverMentions, has, lacks
from dsv4_patch.overlay.fingerprint import fingerprint


def verdict_after(toy, source):
    toy.accept()
    toy.write("vllm.engine", source)
    toy.start()
    return import_module("vllm.engine"), toy.verdict()


def test_comments_docstrings_layout_and_neighbours_are_no_drift(toy):
    toy.wrapping()
    source = 'X = 1\r\ndef step(\r\n):\r\n  """Doc."""\r\n  return ("st" "ock")  # why\r\n'
    engine, verdict = verdict_after(toy, source)
    assert (engine.step(), verdict) == ("stock fix", "applied: the source matches 1.0")


def test_a_changed_target_is_left_alone_and_the_version_is_given_as_a_hint(toy):
    toy.wrapping(releases={"pytest": "==0.1"})
    engine, verdict = verdict_after(toy, "def step():\n    return 'new'")
    assert engine.step() == "new"
    assert verdict == (
        "drifted: vllm.engine:step differs from 1.0 "
        f"(the patch is for pytest==0.1, and this is {pytest.__version__})"
    )


def test_what_a_patch_assumes_must_match_too(toy):
    toy.write("vllm.engine", "BLOCK = 128\ndef step():\n    return 'stock'")
    toy.wrapping().assumes("vllm.engine:BLOCK")
    engine, verdict = verdict_after(toy, "def step():\n    return 'stock'")
    assert (engine.step(), verdict) == ("stock", "drifted: vllm.engine:BLOCK is missing")


def test_a_mixture_of_two_known_releases_is_drift(toy):
    toy.patch().assumes("vllm.engine:A", "vllm.engine:B")
    toy.write("vllm.engine", "A = 1\nB = 1")
    toy.accept("0.9")
    toy.write("vllm.engine", "A = 2\nB = 2")
    assert verdict_after(toy, "A = 1\nB = 2")[1].startswith("drifted")


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("def add(name, extra): 1", "applied"),
        ("def add(key): ...", "drifted: vllm.engine:add does"),
    ],
)
def test_an_interface_may_change_its_body_but_not_lose_a_parameter(toy, source, expected):
    toy.patch().uses("vllm.engine:add", "name")
    assert verdict_after(toy, source)[1].startswith(expected)


def test_a_fingerprint_without_evidence_stays_off(toy):
    toy.wrapping()
    toy.accept("2.0", verified=False)
    toy.start()
    assert import_module("vllm.engine").step() == "stock"
    assert toy.verdict() == "unverified: its test has not run on 2.0"


FIXED = Evidence("it has the fix", has("vllm.engine:step", "return 'fixed'"))
NO_FEATURE = Evidence("it has no engine", lacks("vllm.engine:step"), NeverMentions("vllm", "STEP"))


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("def step():\n    log()\n    return 'fixed'", "not-needed: it has the fix"),
        ("def step():\n    return 'new'\ndef other():\n    return 'fixed'", "drifted"),
        ("", "unsupported: it has no engine"),
        ("def run_step():\n    return 'stock'", "drifted: vllm.engine:step is missing"),
    ],
    ids=["fixed", "a fix elsewhere", "no such feature", "renamed"],
)
def test_a_patch_is_left_out_only_on_evidence(toy, source, expected):
    toy.wrapping(not_needed_if=(FIXED,), unsupported_if=(NO_FEATURE,))
    assert verdict_after(toy, source)[1].startswith(expected)


def test_what_is_missing_is_no_evidence_by_itself(toy):
    with pytest.raises(ValueError, match="missing symbols alone"):
        Evidence("it has no engine", lacks("vllm.engine"))
    toy.wrapping(not_needed_if=(Evidence("it has none", NeverMentions("vllm.moved", "step")),))
    assert verdict_after(toy, "")[1].startswith("drifted")


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("def serve():\n    log()\n    return [step(fast=True)]", "applied"),
        ("def serve():\n    return 1", "drifted: it relies on `step(...)` in vllm.engine:serve"),
        ("", "drifted: it relies on"),
    ],
)
def test_only_the_statement_that_a_patch_relies_on_must_stay(toy, source, expected):
    toy.patch().relies_on("vllm.engine:serve", "step(...)")
    assert verdict_after(toy, source)[1].startswith(expected)


def test_small_changes_of_meaning_change_the_fingerprint():
    sources = (
        *("x = 0", "x = False", "x = 0.0", "x = ''", "x = None", "x = b''", "x = []", "x = ()"),
        *("x[1:]", "x[:1]", "f(a, b)", "f(b, a)", "f(*a)", "f(a=a)", "f(**a)"),
        *("f'{a}'", "f'{a!r}'", "f'{a:3}'", "f'{{a}}'", "from a import b", "from .a import b"),
        *("if a:\n  b\nc", "if a:\n  b\n  c", "if a:\n  b\nelse:\n  c"),
        *("def f(a, /): 1", "def f(a): 1", "def f(*, a): 1", "async def f(a): 1"),
    )
    assert len({fingerprint([ast.parse(source)]) for source in sources}) == len(sources)


def test_a_fingerprint_is_the_same_on_every_python():
    """The constant is what Python 3.10 to 3.13 give."""
    source = 'class A(B):\n  async def f(s, *a, k=u"é"):\n    return f"a{k!r:>{s}}" "b" f"{a=}\\n"'
    assert fingerprint([ast.parse(source)]) == "217c239213bed3cc"


MOVED = "vllm.runner:step | vllm.engine:step"


@pytest.mark.parametrize("module", ["vllm.engine", "vllm.runner"])
def test_a_moved_symbol_is_patched_where_this_release_keeps_it(toy, module):
    toy.wrapping(MOVED)
    toy.write("vllm.runner", "from vllm.engine import step")
    toy.accept("1.0")
    if module == "vllm.runner":
        toy.write("vllm.runner", "def step():\n    return 'stock'")
        toy.write("vllm.engine", "from vllm.runner import step")
        toy.accept("2.0")
    toy.start()
    assert [import_module(each).step() for each in ("vllm.runner", "vllm.engine")] == 2 * [
        "stock fix"
    ]
    assert toy.verdict().startswith("applied")


def test_a_symbol_that_has_left_all_its_places_is_drift(toy):
    toy.wrapping(MOVED)
    assert verdict_after(toy, "")[1] == "drifted: vllm.runner:step or vllm.engine:step is missing"


@pytest.mark.parametrize(("addition", "state"), [("", "applied"), ("def extra(): 1", "drifted")])
def test_an_optional_symbol_must_be_as_present_as_in_a_known_release(toy, addition, state):
    toy.wrapping().wraps("vllm.engine:extra", optional=True)(print)
    assert verdict_after(toy, f"def step():\n    return 'stock'\n{addition}")[1].startswith(state)
