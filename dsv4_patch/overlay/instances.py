"""Edits to live objects, for what a patch must change on one engine and not on its class."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from dsv4_patch.overlay.wrappers import wraps_ours

# The records are kept on the object. They refer to it, and would keep it alive from anywhere else.
_RECORDS = "_dsv4_patch_edits"
_ABSENT = object()


class _Record(NamedTuple):
    original: object
    written: object


class InstanceEdit:
    """One attribute that a patch changes on objects of one upstream class.

    `Patch.edits_instances` declares it. `status` then lists it, the start-up check notices if other
    code overwrites it, and it is undone with its patch.
    """

    def __init__(self, owner: str, attribute: str, is_optional: bool) -> None:
        self.owner = owner
        self.attribute = attribute
        self._is_optional = is_optional
        self._is_off = False
        self._instances: list[weakref.ref[object]] = []

    def __str__(self) -> str:
        return f"{self.attribute} of a live {self.owner}"

    def replace(self, instance: object, value: object) -> None:
        """Sets the attribute to `value`."""
        self._write(instance, lambda _: value)

    def add(self, instance: object, value: object) -> None:
        """Sets an attribute that upstream's class does not have."""
        self._write(instance, lambda _: value, is_new=True)

    def wrap(self, instance: object, wrapper: Callable[..., Any]) -> None:
        """Has calls of the attribute go to `wrapper(original, *args, **kwargs)`."""

        def wrapped(original: Callable[..., Any]) -> object:
            def call(*args: Any, **kwargs: Any) -> Any:
                # Another wrapper may still call this one after it is undone.
                if self._is_off:
                    return original(*args, **kwargs)
                return wrapper(original, *args, **kwargs)

            vars(call)["__wrapped__"] = original
            return call

        self._write(instance, wrapped)

    def is_overwritten(self) -> bool:
        """Whether other code has replaced our value on any object."""
        return not all(
            wraps_ours(getattr(instance, self.attribute, None), record.written)
            for instance, record in self._records()
        )

    def undo(self) -> None:
        """Puts the original values back. What other code has put there since stays."""
        for instance, record in self._records():
            if getattr(instance, self.attribute, None) is record.written:
                setattr(instance, self.attribute, record.original)
                if record.original is _ABSENT:
                    delattr(instance, self.attribute)
            del vars(instance)[_RECORDS][self]
        self._instances.clear()
        self._is_off = True

    @contextmanager
    def suspended(self) -> Iterator[None]:
        """Meanwhile no object is edited, and wrappers only pass their calls on."""
        with swapped(self, "_is_off", True):
            yield

    def _write(self, instance: object, make: Callable[[Any], object], is_new: bool = False) -> None:
        if self._is_off:
            return
        original = getattr(instance, self.attribute, _ABSENT)
        if original is _ABSENT and not is_new:
            if self._is_optional:
                return
            raise AttributeError(f"dsv4-patch cannot edit {self}, which has no such attribute")
        written = make(original)
        setattr(instance, self.attribute, written)
        records = vars(instance).setdefault(_RECORDS, {})
        if self in records:
            original = records[self].original
        else:
            self._instances = [each for each in self._instances if each() is not None]
            self._instances.append(weakref.ref(instance))
        records[self] = _Record(original, written)

    def _records(self) -> Iterator[tuple[object, _Record]]:
        for reference in self._instances:
            if (instance := reference()) is not None:
                yield instance, vars(instance)[_RECORDS][self]


@contextmanager
def swapped(instance: object, attribute: str, value: object) -> Iterator[None]:
    """Gives an attribute another value for one call of upstream's, and then restores it."""
    original = getattr(instance, attribute)
    is_inherited = callable(original) and attribute not in vars(instance)
    setattr(instance, attribute, value)
    try:
        yield
    finally:
        setattr(instance, attribute, original)
        # A bound method that is left on the object would hide later changes to its class.
        if is_inherited:
            vars(instance).pop(attribute, None)
