import functools
import importlib
from importlib import import_module

import pytest

from dsv4_patch import boot


def test_a_patch_waits_for_its_target_and_applies_once(toy):
    toy.wrapping()
    toy.start()
    boot.install("dsv4_patch.overlay.process:around_import")
    assert toy.verdict().startswith("pending")
    engine = import_module("vllm.engine")
    toy.overlay.synchronise()
    assert engine.step() == "stock fix"
    assert toy.verdict() == "applied: the source matches 1.0"


def test_methods_keep_their_kind(toy):
    toy.write(
        "vllm.engine",
        """
        class Engine:
            def plain(self, x): return f"{type(self).__name__} {x}"
            @classmethod
            def of_class(cls, x): return f"{cls.__name__} {x}"
            @staticmethod
            def static(x): return f"Child {x}"
        class Child(Engine): ...
        """,
    )
    kinds = ("plain", "of_class", "static")
    for kind in kinds:
        toy.wrapping(f"vllm.engine:Engine.{kind}", kind)
    toy.start()
    child = import_module("vllm.engine").Child()
    assert [getattr(child, kind)(1) for kind in kinds] == [f"Child 1 {kind}" for kind in kinds]
    assert type(child).plain(child, 1) == "Child 1 plain"


def test_a_copy_made_in_an_import_cycle_is_repaired_and_undone(toy):
    toy.write("vllm.engine", "def step():\n    return 'stock'\nimport vllm.user")
    toy.write("vllm.user", "from vllm.engine import step as renamed")
    toy.wrapping()
    toy.start()
    import_module("vllm.engine")
    user = import_module("vllm.user")
    assert user.renamed() == "stock fix"
    toy.overlay.undo("fix")
    assert user.renamed() == "stock"


def test_undoing_one_patch_keeps_the_other_and_undoing_both_gives_the_original(toy):
    toy.wrapping(name="inner")
    toy.wrapping(name="outer")
    toy.start()
    engine = import_module("vllm.engine")
    assert engine.step() == "stock inner outer"
    original = engine.step.__wrapped__.__wrapped__
    toy.overlay.undo("inner")
    toy.overlay.synchronise()
    assert (engine.step(), toy.verdict(0)) == ("stock outer", "off: undone")
    toy.overlay.undo("outer")
    assert engine.step is original


def test_a_registry_entry_is_added_and_taken_out(toy):
    toy.write("vllm.engine", "class Parsers:\n    table = {'old': 1}")
    toy.patch().registers("vllm.engine:Parsers.table", "new", 2)
    toy.start()
    table = import_module("vllm.engine").Parsers.table
    assert table == {"old": 1, "new": 2}
    toy.overlay.undo("fix")
    assert table == {"old": 1}


def test_a_second_import_after_a_failure_is_patched(toy):
    toy.write("vllm.engine", "def step():\n    return 'stock'\nimport vllm.driver")
    toy.wrapping()
    toy.start()
    with pytest.raises(ImportError):
        import_module("vllm.engine")
    assert toy.verdict().startswith("pending")
    toy.write("vllm.driver", "")
    assert import_module("vllm.engine").step() == "stock fix"


def test_a_reloaded_module_and_its_old_copies_are_patched_once(toy):
    toy.write("vllm.user", "from vllm.engine import step")
    toy.wrapping()
    toy.start()
    user = import_module("vllm.user")
    engine = importlib.reload(import_module("vllm.engine"))
    assert (engine.step(), user.step()) == ("stock fix", "stock fix")


@pytest.mark.parametrize("first", ["vllm.engine", "vllm_ascend.patch"])
@pytest.mark.parametrize(
    ("theirs", "expected"), [("'ascend'", "ascend fix"), ("step() + ' ascend'", "stock ascend fix")]
)
def test_ours_goes_around_vllm_ascends_patch_in_either_order(toy, first, theirs, expected):
    toy.write(
        "vllm_ascend.patch",
        f"import vllm.engine\nstep = vllm.engine.step\nvllm.engine.step = lambda: {theirs}",
    )
    toy.wrapping(after="vllm_ascend.patch")
    toy.start()
    for module in (first, "vllm_ascend.patch"):
        import_module(module)
    assert import_module("vllm.engine").step() == expected
    assert toy.verdict().startswith("applied")


def test_applied_is_said_only_while_the_live_symbol_is_ours(toy):
    toy.wrapping()
    toy.start()
    engine = import_module("vllm.engine")
    engine.step = functools.cache(engine.step)
    assert toy.verdict().startswith("applied")
    engine.step = lambda: "theirs"
    assert toy.verdict() == "overwritten: other code has replaced vllm.engine:step"
    toy.overlay.undo("fix")
    assert engine.step() == "theirs"


def test_a_patch_that_fails_half_way_is_taken_back_whole(toy):
    toy.write("vllm.later", "def run(): ...")
    toy.wrapping().replaces("vllm.later:run")(lambda _: 1 / 0)
    toy.start()
    engine = import_module("vllm.engine")
    import_module("vllm.later")
    assert engine.step() == "stock"
    assert toy.verdict().startswith("drifted: applying it to vllm.later:run failed: ZeroDivision")
