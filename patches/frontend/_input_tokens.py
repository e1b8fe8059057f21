"""Serves `/v1/responses/input_tokens`, which counts the prompt of a Responses request."""

from dsv4_patch.apis import Json
from dsv4_patch.apis.responses_request import read_responses_request
from dsv4_patch.patches._adapters.api_requests import ApiRequest
from dsv4_patch.patches._adapters.serving import HttpRequest
from dsv4_patch.patches.frontend._body_reader import json_body
from dsv4_patch.patches.frontend._counting import count_prompt
from dsv4_patch.patches.frontend._responses_store import item_finder, stored_items


async def count_input_tokens(request: ApiRequest, raw_request: HttpRequest) -> object:
    state, sent = raw_request.app.state, await json_body(raw_request)
    responses, previous = state.openai_serving_responses, sent.get("previous_response_id")
    if previous is not None and str(previous) not in responses.response_store:
        return responses._make_not_found_error(str(previous))

    def as_chat(body: Json) -> Json:
        earlier = stored_items(responses, previous)
        return read_responses_request(body, earlier, item_finder(responses)).chat_body

    # This object has the server's limit on counting, on the releases that have one.
    tokens = await count_prompt(state.anthropic_serving_messages, request, sent, as_chat)
    if not isinstance(tokens, int):
        return tokens
    return {"object": "response.input_tokens", "input_tokens": tokens}
