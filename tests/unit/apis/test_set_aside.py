"""The fields that we take out of a body before pydantic validates it."""

import json

from dsv4_patch.apis.set_aside import set_chat_aside, take_back, without_set_aside

OURS = {"messages": [{"role": "tool", "content": [{"type": "image"}]}], "reasoning_effort": "max"}


def test_the_fields_come_back_once_and_the_clients_options_stay():
    shared = {"tools": [{"defer_loading": True}], "tool_choice": "auto"}
    body = {**OURS, **shared, "chat_template_kwargs": {"thinking": True}}
    set_chat_aside(body)
    options = body.pop("chat_template_kwargs")
    assert body == {"messages": [{"role": "user", "content": ""}], **shared}
    assert without_set_aside(options) == {"thinking": True}
    assert [take_back(options), take_back(options)] == [OURS | shared, {}]
    assert options == {"thinking": True}


def test_the_same_json_from_a_client_is_an_ordinary_option():
    body = dict(OURS)
    set_chat_aside(body)
    sent = json.loads(json.dumps(body["chat_template_kwargs"]))
    assert take_back(sent) == {}
    assert without_set_aside(sent) == sent != {}
