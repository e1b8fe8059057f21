"""Builds wrappers, and recognises ours under other people's."""

from collections.abc import Callable
from typing import Any

_MAX_FOREIGN_WRAPPERS = 100


def wrap(original: Any, wrapper: Callable[..., Any]) -> Any:
    """Returns a wrapt proxy of `original` that calls `wrapper(original, *args, **kwargs)`."""
    # The launch check must load without wrapt, in order to say that it is missing.
    from wrapt import FunctionWrapper

    if isinstance(original, staticmethod | classmethod):
        return type(original)(wrap(original.__func__, wrapper))

    def call(_: Any, instance: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return wrapper(original, *(args if instance is None else (instance, *args)), **kwargs)

    return FunctionWrapper(original, call)


def why_wrapt_fails() -> str | None:
    try:
        wrap(len, len)
    except Exception as error:
        return f"wrapt cannot be used: {error!r}; run pip install wrapt"
    return None


def wraps_ours(live: object, ours: object) -> bool:
    """Whether `live` is `ours`, or a wrapper whose chain of `__wrapped__` leads to it."""
    for _ in range(_MAX_FOREIGN_WRAPPERS):
        if live is ours:
            return True
        live = getattr(live, "__wrapped__", None)
    return False
