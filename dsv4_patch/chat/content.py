"""Reads the content of a message, which is a string or a list of parts, as text."""

from collections.abc import Mapping

from dsv4_patch.chat.conversation import UnreadableMedia
from dsv4_patch.chat.fields import Field

# The key that holds the text, by the part's type.
_TEXT_PARTS = {
    "text": "text",
    "input_text": "text",
    "output_text": "text",
    "refusal": "refusal",
    "tool_reference": "tool_name",
}
_THINKING_PARTS = ("thinking", "reasoning", "reasoning_text", "redacted_thinking")
_MEDIA_PARTS = {
    **dict.fromkeys(("image", "image_url", "input_image", "image_embeds"), "image"),
    **dict.fromkeys(("document", "file", "input_file", "container_upload"), "file"),
    **dict.fromkeys(("audio", "audio_url", "input_audio", "audio_embeds"), "audio"),
    **dict.fromkeys(("video", "video_url", "input_video"), "video"),
}


def text_parts(content: Field, role: str, is_newest: bool = False) -> list[str]:
    """Returns the text of each part. For `is_newest`, see `part_text`."""
    if isinstance(content.value, str):
        return [content.text()]
    if not content.given and role == "user":
        content.refuse("is required")
    parts = (part for part in content.items() if role != "assistant" or not _is_thinking(part))
    return [part_text(part, role, is_newest) for part in parts]


def part_text(part: Field, role: str, is_newest: bool = False) -> str:
    """Returns a part's text, or a placeholder for an image or other media.

    Media in the newest message are refused, so that the user learns of it. Clients keep them in
    the history all the same, where a refusal would end the conversation for good.
    """
    if isinstance(part.value, str):
        return part.text()
    kind = part["type"].name()
    if kind in _TEXT_PARTS:
        text = part[_TEXT_PARTS[kind]]
        return text.text() if text.given else text.refuse("is required")
    if kind == "document" and part["source"]["type"].value == "text":
        texts = (part["title"], part["context"], part["source"]["data"])
        return "\n\n".join(each.text() for each in texts if each.text())
    if role == "tool":
        return f"[Unsupported {kind}]"
    if _is_thinking(part):
        return _thinking_text(part)
    if kind not in _MEDIA_PARTS:
        part["type"].refuse(f"DeepSeek-V4 reads text only, not {kind!r}")
    if is_newest:
        raise UnreadableMedia(_MEDIA_PARTS[kind], part.path)
    return f"[Unsupported {_MEDIA_PARTS[kind]}: it was left out, because you can read only text]"


def newest_message(messages: list[Field]) -> Field | None:
    """Returns the last message, except for the instructions that an agent adds after it."""
    spoken = (each for each in reversed(messages) if each["role"].value != "system")
    return next(spoken, messages[-1] if messages else None)


def referenced_tools(content: Field) -> list[str]:
    """Returns the names in the `tool_reference` parts, with which a search loads its tools."""
    parts = content.items() if isinstance(content.value, list) else ()
    return [part["tool_name"].text() for part in parts if _type_of(part) == "tool_reference"]


def past_reasoning(message: Field) -> str:
    """Returns an assistant message's reasoning, from its own field or else from its content."""
    content = message["content"]
    parts = () if isinstance(content.value, str) else filter(_is_thinking, content.items())
    own = message["reasoning"].text() or message["reasoning_content"].text()
    return own or "".join(map(_thinking_text, parts))


def _type_of(part: Field) -> object:
    return part["type"].value if isinstance(part.value, Mapping) else None


def _is_thinking(part: Field) -> bool:
    return _type_of(part) in _THINKING_PARTS


def _thinking_text(part: Field) -> str:
    """Returns the text of a thinking part. Clients use three keys, and Mistral's has a list."""
    given = next((part[key] for key in ("thinking", "reasoning") if part[key].given), part["text"])
    if isinstance(given.value, list):
        return "".join(each["text"].text() for each in given.items())
    return given.text()
