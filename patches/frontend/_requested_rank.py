"""Has `/v1/responses` obey `X-data-parallel-rank`, which stock does only from 0.35.0rc1 on."""

import copy
from typing import Any, TypeVar, cast

from dsv4_patch.patches._adapters.serving import EngineClient, EngineServing, HttpRequest

_Serving = TypeVar("_Serving", bound=EngineServing)


class _OneRank:
    """Stands in for the engine client during one request."""

    def __init__(self, engine: EngineClient, rank: int) -> None:
        self._engine, self._rank = engine, rank

    def __getattr__(self, name: str) -> Any:
        return getattr(self._engine, name)

    def generate(self, *args: Any, **kwargs: Any) -> object:
        return self._engine.generate(*args, **kwargs | {"data_parallel_rank": self._rank})


def with_requested_rank(serving: _Serving, raw_request: HttpRequest | None) -> _Serving:
    if (rank := serving._get_data_parallel_rank(raw_request)) is None:
        return serving
    serving = copy.copy(serving)
    serving.engine_client = cast(EngineClient, _OneRank(serving.engine_client, rank))
    return serving
