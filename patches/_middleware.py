"""Adds ASGI middleware to an app that is about to listen, and accepts no more of its own."""

from collections.abc import Callable

from dsv4_patch.apis.asgi import App
from dsv4_patch.overlay.instances import InstanceEdit
from dsv4_patch.patches._adapters.serving import HttpApp


def add_outermost(edit: InstanceEdit, app: HttpApp, middleware: Callable[[App], App]) -> None:
    """`edit` is the patch's edit of FastAPI's `middleware_stack`. Several patches may have one."""
    edit.replace(app, _around(app.middleware_stack or app.build_middleware_stack(), middleware))


def add_innermost(edit: InstanceEdit, app: HttpApp, middleware: Callable[[App], App]) -> None:
    """Adds it inside the operator's own. `edit` is an edit of APIRouter's `middleware_stack`."""
    edit.replace(app.router, _around(app.router.middleware_stack, middleware))


def _around(inner: App, middleware: Callable[[App], App]) -> App:
    outer = middleware(inner)
    # This shows the start-up check that an earlier patch's middleware is still in use.
    vars(outer)["__wrapped__"] = inner
    return outer
