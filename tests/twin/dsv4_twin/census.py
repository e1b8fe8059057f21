"""`--middleware dsv4_twin.census.Census`: GET /census counts what requests have left behind."""

import gc
from collections import Counter

from starlette.responses import JSONResponse

_ONE_A_REQUEST = {
    *("Turn", "ReplyParser", "MessageEvents", "OutputItems", "Written"),
    # vllm's own, which stays until the engine has been told to abort.
    "RequestState",
}


class Census:
    def __init__(self, app):
        self.app = app

    async def __call__(self, scope, receive, send):
        if scope.get("path") != "/census":
            return await self.app(scope, receive, send)
        gc.collect()
        names = (type(each).__name__ for each in gc.get_objects())
        counts = Counter(name for name in names if name in _ONE_A_REQUEST)
        return await JSONResponse(counts)(scope, receive, send)
