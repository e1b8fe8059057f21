"""Checks that the overlay has declared each of its edits to a live engine core."""

from functools import partial

from dsv4_patch.overlay.matching import State
from dsv4_patch.overlay.process import current_overlay


def check_edits(core, pools, report):
    """Overwrites each attribute that holds code of ours, and counts the patches that notice.

    As many must notice as there are layers of our code in the attribute.
    """
    for label, owner in _live_objects(core, pools):
        for name, value in list(vars(owner).items()):
            if layers := sum(map(_is_ours, _layers(value))):
                setattr(owner, name, None)
                noticing = report.edits[f"{label}.{name}"] = _overwritten_patches()
                setattr(owner, name, value)
                if len(noticing) != layers:
                    report.faults.setdefault("undeclared edit", f"{label}.{name}")
    if hidden := _overwritten_patches():
        report.faults.setdefault("undeclared edit", f"on top of those of {hidden}")


def _live_objects(core, pools):
    scheduler, manager = core.scheduler, core.scheduler.kv_cache_manager
    yield "core", core
    yield "scheduler", scheduler
    if scheduler.connector:
        yield "connector", scheduler.connector
    yield "manager", manager
    yield "coordinator", manager.coordinator
    for each in manager.coordinator.single_type_managers:
        yield "group", each
    for each in {manager.block_pool, *pools}:
        yield "pool", each


def _layers(value):
    """Yields a value, and then each function that it wraps."""
    while value is not None:
        yield value
        value = getattr(value, "__wrapped__", None)


def _is_ours(value):
    """Whether this is a function or method of the overlay, or an instance of one of its classes."""
    while isinstance(value, partial):
        value = value.func
    # functools.wraps changes a function's `__module__`, but not its globals.
    module = getattr(value, "__globals__", {}).get("__name__", type(value).__module__)
    return module.startswith("dsv4_patch.")


def _overwritten_patches():
    overlay = current_overlay()
    editing = (each for each in overlay.patches if each.instance_edits)
    return sorted(each.name for each in editing if overlay.verdict(each).state is State.OVERWRITTEN)
