import gc
import weakref
from importlib import import_module

import pytest

from dsv4_patch.overlay.instances import swapped
from dsv4_patch.overlay.start_up import Refusal, problems

ENGINE = """
    class Engine:
        queue = "stock queue"
        def step(self): return "stock"
"""


@pytest.fixture
def engine(toy):
    toy.write("vllm.engine", ENGINE)
    return import_module("vllm.engine").Engine()


def wrap_step(toy, engine, name):
    edit = toy.patch(name).edits_instances("Engine", "step")
    edit.wrap(engine, lambda stock: f"{stock()} {name}")


def test_an_edit_changes_one_object_and_is_undone_with_its_patch(toy, engine):
    wrap_step(toy, engine, "fix")
    toy.patches[0].edits_instances("Engine", "queue").replace(engine, "ours")
    toy.start()
    assert (engine.step(), engine.queue, type(engine)().step()) == ("stock fix", "ours", "stock")
    toy.overlay.undo("fix")
    assert (engine.step(), engine.queue) == ("stock", "stock queue")


def test_an_added_attribute_is_gone_once_it_is_undone(toy, engine):
    toy.patch().edits_instances("Engine", "extra").add(engine, "ours")
    toy.start()
    assert engine.extra == "ours"
    toy.overlay.undo("fix")
    assert not hasattr(engine, "extra")


def test_two_patches_can_wrap_one_method(toy, engine):
    wrap_step(toy, engine, "inner")
    wrap_step(toy, engine, "outer")
    toy.start()
    assert engine.step() == "stock inner outer"
    assert problems(toy.overlay, "v4") == []


def test_undoing_the_inner_of_two_wrappers_keeps_the_outer(toy, engine):
    wrap_step(toy, engine, "inner")
    wrap_step(toy, engine, "outer")
    toy.start()
    toy.overlay.undo("inner")
    assert engine.step() == "stock outer"


def test_an_overwritten_edit_stops_the_server(toy, engine):
    wrap_step(toy, engine, "fix")
    toy.start()
    engine.step = lambda: "a plugin's"
    assert toy.verdict() == "overwritten: other code has replaced step of a live Engine"
    with pytest.raises(Refusal, match="fix is overwritten"):
        problems(toy.overlay, "v4")


def test_a_missing_attribute_is_an_error_unless_it_is_optional(toy, engine):
    patch = toy.patch()
    patch.edits_instances("Engine", "renamed", optional=True).replace(engine, 1)
    assert not hasattr(engine, "renamed")
    with pytest.raises(AttributeError, match="cannot edit renamed of a live Engine"):
        patch.edits_instances("Engine", "renamed").replace(engine, 1)


def test_an_edit_does_not_keep_its_object_alive(toy, engine):
    another = type(engine)()
    wrap_step(toy, another, "fix")
    reference = weakref.ref(another)
    del another
    gc.collect()
    assert reference() is None


@pytest.mark.parametrize("attribute", ["step", "queue"])
def test_a_swap_ends_even_if_the_call_fails(engine, attribute):
    def fail():
        with swapped(engine, attribute, "ours"):
            raise KeyError(getattr(engine, attribute))

    with pytest.raises(KeyError, match="ours"):
        fail()
    assert (engine.step(), engine.queue) == ("stock", "stock queue")
    assert "step" not in vars(engine)
