"""An image is refused when it is new, and does not end the conversation that keeps it."""

import pytest

from dsv4_patch.apis.messages_request import as_chat_request
from dsv4_patch.chat import RequestError, Revision, encode, read_request
from support.cases import assistant, user

TEXT = {"type": "text", "text": "Look."}
REMINDER = {"role": "system", "content": "Be brief."}
MEDIA = [
    ("image_url", "image"),
    ("image", "image"),
    ("input_image", "image"),
    ("document", "file"),
    ("file", "file"),
    ("input_audio", "audio"),
    ("video_url", "video"),
]
pytestmark = pytest.mark.parametrize("as_chat", [dict, as_chat_request], ids=["chat", "messages"])


def prompt(as_chat, *messages):
    return encode(read_request(as_chat({"messages": list(messages)})), Revision.JULY).text


@pytest.mark.parametrize(("kind", "noun"), MEDIA)
@pytest.mark.parametrize("after", [[], [REMINDER]], ids=["last", "before-a-reminder"])
def test_in_the_newest_message_it_is_refused(as_chat, kind, noun, after):
    said = rf"^Could not process {noun}: .*messages\[2\]\.content\[0\]"
    with pytest.raises(RequestError, match=said):
        prompt(as_chat, user("q"), assistant("So."), user([{"type": kind}, TEXT]), *after)


@pytest.mark.parametrize(("kind", "noun"), MEDIA)
@pytest.mark.parametrize("between", [[], [assistant("So.")]], ids=["refused", "answered"])
def test_in_an_earlier_one_the_model_is_told_of_it(as_chat, kind, noun, between):
    found = prompt(as_chat, user([TEXT, {"type": kind}]), *between, user("Never mind."))
    assert f"Look.\n\n[Unsupported {noun}: it was left out" in found


def test_a_document_of_plain_text_is_read(as_chat):
    source = {"type": "text", "media_type": "text/plain", "data": "High at noon."}
    found = prompt(as_chat, user([{"type": "document", "title": "Tides", "source": source}, TEXT]))
    assert "Tides\n\nHigh at noon.\n\nLook." in found


def test_a_misspelt_type_is_refused_anywhere(as_chat):
    with pytest.raises(RequestError, match=r"^messages\[0\]\.content\[0\]\.type"):
        prompt(as_chat, user([{"type": "txet"}]), user("q"))
