"""The import hook, which tells a listener of each vllm or vllm-ascend module that is imported.

dsv4_patch.pth installs it in every Python that inherits the variable. So it imports nothing, not
even its listener, until vllm is imported.
"""

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

WATCHED_PACKAGES = ("vllm", "vllm_ascend")


class ImportHook:
    """Stays on `sys.meta_path`, so a retried import or a reload is patched like the first."""

    def __init__(self, listener: str) -> None:
        self._listener = listener

    def find_spec(
        self, name: str, path: "Sequence[str] | None", target: "ModuleType | None" = None
    ) -> "ModuleSpec | None":
        if name.partition(".")[0] not in WATCHED_PACKAGES:
            return None
        # The images install vllm editable, which only another finder can resolve. Those ahead
        # of this one have had their turn, and may be the caller.
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
            if spec is not None:
                if spec.loader is not None:
                    spec.loader = _ReportingLoader(spec, self._listener)  # type: ignore[assignment]
                return spec
        return None


class _ReportingLoader:
    def __init__(self, spec: "ModuleSpec", listener: str) -> None:
        self._spec = spec
        self._listener = listener
        self._loader: Any = spec.loader

    def __getattr__(self, name: str) -> "Any":
        return getattr(self._loader, name)

    def exec_module(self, module: "ModuleType") -> None:
        from pkgutil import resolve_name

        try:
            around_import = resolve_name(self._listener)
        except Exception as error:
            # An ImportError could be taken for a missing vllm, and passed over.
            raise SystemExit(
                f"dsv4-patch: the overlay cannot be loaded: {error!r}. "
                "Install dsv4-patch again, or unset VLLM_ASCEND_APPLY_DSV4_PATCH"
            ) from None

        self._spec.loader = module.__loader__ = self._loader
        with around_import(self._spec.name):
            self._loader.exec_module(module)


def install(listener: str) -> None:
    """Installs the hook. `listener` is a function, written `module:name`.

    It takes a module's name, and returns a context manager to execute that module in.
    """
    # In a virtual environment, Python runs each .pth file twice.
    if not is_installed():
        sys.meta_path.insert(0, ImportHook(listener))


def is_installed() -> bool:
    return any(isinstance(finder, ImportHook) for finder in sys.meta_path)
