"""Reads a request's tools, and decides where in the prompt each one is listed.

A deferred tool is listed where it is loaded. In the list at the top, it would change the start of
the prompt, and the whole conversation would be computed again.
"""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace

from dsv4_patch.chat.conversation import Conversation, Message, Tool
from dsv4_patch.chat.custom_tools import custom_parameters
from dsv4_patch.chat.fields import Field

_MAY_LIST_TOOLS = ("system", "developer", "user", "tool")


def read_tools(tools: Field) -> tuple[Tool, ...]:
    return tuple(map(_tool, tools.items()))


def _tool(entry: Field) -> Tool:
    tool, is_custom = details_of(entry), entry["type"].value == "custom"
    return Tool(
        tool["name"].name(),
        tool["description"].text(),
        custom_parameters(tool["format"]) if is_custom else tool["parameters"].object(),
        is_strict=tool["strict"].flag(),
        is_deferred=entry["defer_loading"].flag() or tool["defer_loading"].flag(),
        is_custom=is_custom,
    )


def details_of(entry: Field) -> Field:
    """Returns the object that has the name, in a tool or in a choice of one."""
    return entry["custom" if entry["type"].value == "custom" else "function"]


def with_tools_in_place(conversation: Conversation) -> Conversation:
    """Moves each deferred tool to the message that loads it, and lists no tool twice."""
    messages = conversation.messages
    first = tuple(tool for tool in conversation.tools if not tool.is_deferred)
    is_mixed = 0 < len(first) < len(conversation.tools)
    if not is_mixed and not any(message.tools for message in messages):
        # Either nothing is deferred, or the model has no tool with which to load the others.
        return conversation
    deferred = {tool.name: tool for tool in conversation.tools if tool.is_deferred}
    loads = [[*each.tools, *_named(each.references, deferred)] for each in messages]
    loaded = {tool.name for tools in loads for tool in tools}
    unloaded = {name: tool for name, tool in deferred.items() if name not in loaded}
    for index, name in _uses(conversation):
        if name in unloaded:
            if index is None:
                first += (unloaded.pop(name),)
            else:
                loads[index].append(unloaded.pop(name))
    listed = {tool.name: tool for tool in first}
    placed = tuple(map(lambda each, tools: _listing(each, tools, listed), messages, loads))
    return replace(conversation, messages=placed, tools=first, unlisted=tuple(unloaded.values()))


def _named(names: Iterable[str], tools: Mapping[str, Tool]) -> Iterator[Tool]:
    return (tools[name] for name in names if name in tools)


def _uses(conversation: Conversation) -> Iterator[tuple[int | None, str]]:
    """Yields the tool of each past or forced call, with the last message that could list it.

    A client may force a deferred tool, or drop the search that loaded it when it compacts.
    """
    place = None
    for index, message in enumerate(conversation.messages):
        place = index if message.role in _MAY_LIST_TOOLS else place
        yield from ((place, call.name) for call in message.calls)
    if conversation.named_tool:
        yield place, conversation.named_tool


def _listing(message: Message, tools: list[Tool], listed: dict[str, Tool]) -> Message:
    """Gives the message those of the tools that are new or changed, and notes them in `listed`."""
    new = []
    for tool in tools:
        if listed.get(tool.name) != tool:
            listed[tool.name] = tool
            new.append(tool)
    return message._replace(tools=tuple(new)) if tools else message
