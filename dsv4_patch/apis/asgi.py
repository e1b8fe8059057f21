"""The types of ASGI, the interface between a web server, its middleware and its app."""

from collections.abc import Awaitable, Callable

from dsv4_patch.apis import Json

Receive = Callable[[], Awaitable[Json]]
Send = Callable[[Json], Awaitable[None]]
# The first argument is the scope, which describes the connection.
App = Callable[[Json, Receive, Send], Awaitable[None]]
