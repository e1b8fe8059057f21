"""A sampling option that the engine cannot take is a 400 on every endpoint."""

import json
from pathlib import Path

import pytest

from support.api import message_of_400

FROM_THE_FIELD = Path(__file__).parents[2] / "data/field/requests"
GENERATE = "/inference/v1/generate"


def generate(server, body):
    response = server.post(GENERATE, body | {"model": server.model})
    assert server.turn("alive").content == "alive"
    return response


def test_a_stop_token_past_the_vocabulary(production):
    (path,) = FROM_THE_FIELD.glob("13-*.json")
    (request,) = json.loads(path.read_bytes())["requests"]
    assert request["path"] == GENERATE
    assert "stop_token_ids" in message_of_400(generate(production, request["body"]))


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize(
    "options",
    [
        {"stop_token_ids": [-200_000], "min_tokens": 1},
        {"seed": 2**63},
        {"repetition_penalty": 1e-44},
        {"bad_words": [" "]},
        {"structured_outputs": {"regex": "\0"}},
    ],
    ids=lambda options: next(iter(options)),
)
def test_options_that_come_as_sampling_params(production, options, stream):
    body = {"token_ids": [20, 30], "sampling_params": options, "stream": stream}
    assert next(iter(options)) in message_of_400(generate(production, body))


def test_valid_sampling_params_are_served(production):
    options = {"stop_token_ids": [7], "min_tokens": 1, "max_tokens": 1, "seed": 3}
    response = generate(production, {"token_ids": [20, 30], "sampling_params": options})
    assert response.status_code == 200, response.text
