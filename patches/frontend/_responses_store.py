"""Keeps conversations in vllm's store of responses, as input items."""

from functools import partial

from dsv4_patch.apis import Json
from dsv4_patch.apis.responses_input import FindItem
from dsv4_patch.patches._adapters.responses import Response, ResponsesServing


def store_response(serving: ResponsesServing, response: Response, inputs: list[Json]) -> None:
    """Stores a response with the items before it, and indexes its own items by their ids."""
    serving.response_store[response.id] = response
    serving.msg_store[response.id] = [*inputs, *response.output]
    for item in response.output:
        # No client can choose a response id that equals this key.
        serving.msg_store["item", item["id"]] = [item]


def stored_items(serving: ResponsesServing, response_id: str | None) -> list[Json]:
    """Returns the conversation that ends with a stored response."""
    return serving.msg_store[response_id] if response_id else []


def item_finder(serving: ResponsesServing) -> FindItem | None:
    return partial(_find_item, serving) if serving.enable_store else None


def _find_item(serving: ResponsesServing, item_id: str) -> Json | None:
    found = serving.msg_store.get(("item", item_id))
    return found[0] if found else None
