"""`--middleware hurrying.Hurry`: `?hurry` in a request's URL makes keep-alives frequent."""

from contextlib import nullcontext

from dsv4_patch.apis import keep_alive
from dsv4_patch.overlay.instances import swapped


class Hurry:
    def __init__(self, app):
        self.app = app

    async def __call__(self, scope, receive, send):
        is_hurried = scope.get("query_string") == b"hurry"
        with swapped(keep_alive, "INTERVAL_SECONDS", 0.002) if is_hurried else nullcontext():
            await self.app(scope, receive, send)
