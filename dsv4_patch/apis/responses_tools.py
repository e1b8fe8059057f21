"""Gives the model every kind of Responses tool as a function, and turns its calls back into items.

The forms are those of DeepSeek's own API: `shop__price` for a tool in a namespace, and one string
parameter `input` for a custom tool.
"""

import json
from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import NamedTuple
from uuid import uuid4

from dsv4_patch.apis import Json
from dsv4_patch.apis.responses_built_ins import BUILT_INS
from dsv4_patch.apis.tool_input import portable
from dsv4_patch.chat.custom_tools import custom_input, custom_parameters
from dsv4_patch.chat.fields import Field

# The kind of tool, by the type of its call's item.
CALL_TYPES = {
    "function_call": "function",
    "custom_tool_call": "custom",
    **{f"{kind}_call": kind for kind in ("tool_search", *BUILT_INS)},
}
# OpenAI runs these tools on its own servers, or they need a model that can see. Their types, and
# those of their items, begin with these words.
HOSTED = (
    "web_search",
    "file_search",
    "code_interpreter",
    "image_generation",
    "mcp",
    "computer",
    "clock",
    "program",
    "video",
)
_ITEM_TYPES = {kind: item_type for item_type, kind in CALL_TYPES.items()}
_NAMED = ("function", "custom")
# It is repeated in the name of each of its tools.
_LONGEST_NAMESPACE = 256
_SEARCH_DESCRIPTION = "Searches for more tools, which you can then call."
_SEARCH_PARAMETERS = {
    "type": "object",
    "properties": {"query": {"type": "string"}},
    "required": ["query"],
}


class _Identity(NamedTuple):
    """What the client calls a tool."""

    kind: str
    namespace: str
    name: str

    @classmethod
    def of(cls, kind: str, holder: Field, namespace: str) -> "_Identity":
        return (
            cls(kind, namespace, holder["name"].name()) if kind in _NAMED else cls(kind, "", kind)
        )

    @property
    def joined(self) -> str:
        is_separated = not self.namespace or self.namespace[-1] == "_" or self.name[0] == "_"
        return f"{self.namespace}{'' if is_separated else '__'}{self.name}"


class Toolset:
    """The tools of one request: those in `tools`, and those that its input items add."""

    def __init__(self, tools: Field) -> None:
        self._names: dict[_Identity, str] = {}
        self._identities: dict[str, _Identity] = {}
        self._clashes: Counter[str] = Counter()
        self._by_namespace: defaultdict[str, list[str]] = defaultdict(list)
        # OpenAI's named choice has no field for a namespace, so clients spell a name in many ways.
        self._by_spelling: defaultdict[str, list[str]] = defaultdict(list)
        # The types of the tools that the model does not get.
        self.left_out: set[str] = set()
        # The entries of `tools` that it gets, as the client sent them.
        self.offered = [tool.value for tool in tools.items() if _is_callable(tool)]
        # If names clash, the client's own tools keep theirs.
        for tool in tools.items():
            if tool["type"].value in _NAMED:
                self._register(_Identity.of(tool["type"].value, tool, ""))
        self._can_search = any(tool["type"] == "tool_search" for tool in self.offered)
        # The chat-completions form of `tools`.
        self.functions = self.add(tools, may_defer=True)

    @property
    def has_only_functions(self) -> bool:
        return all(each == ("function", "", name) for name, each in self._identities.items())

    def add(self, tools: Field, may_defer: bool = False) -> list[Json]:
        """Takes in a list of tools, and returns them in the form of chat completions."""
        # Without a search that the client runs, nothing would ever load a deferred tool.
        defers = may_defer and self._can_search
        functions: list[Json] = []
        for tool in tools.items():
            if tool["type"].value == "namespace":
                functions += self._namespace(tool, defers)
            elif _is_callable(tool):
                functions.append(self._function(tool, "", defers))
            else:
                self.left_out.add(tool["type"].value)
        return functions

    def _namespace(self, namespace: Field, defers: bool) -> list[Json]:
        name = namespace["name"].name()
        if len(name) > _LONGEST_NAMESPACE:
            namespace["name"].refuse(f"must be at most {_LONGEST_NAMESPACE} characters")
        members = [tool for tool in namespace["tools"].items() if tool["type"].one_of(_NAMED)]
        functions = [self._function(tool, name, defers) for tool in members if _is_callable(tool)]
        # It can hold all the instructions of an MCP server, so only one tool repeats it.
        first = next((each["function"] for each in functions if not each["defer_loading"]), None)
        if first and (about := namespace["description"].text()):
            first["description"] = "\n".join(filter(None, (about, first["description"])))
        return functions

    def _function(self, tool: Field, namespace: str, defers: bool) -> Json:
        kind = tool["type"].text()
        description, parameters = tool["description"].text(), tool["parameters"].object()
        if kind == "custom":
            parameters = custom_parameters(tool["format"])
        elif kind == "tool_search":
            description = description or _SEARCH_DESCRIPTION
            parameters = parameters or _SEARCH_PARAMETERS
        elif kind in BUILT_INS:
            description = BUILT_INS[kind].description + _skills(tool["environment"])
            parameters = BUILT_INS[kind].parameters
        function = {
            "name": self._register(_Identity.of(kind, tool, namespace)),
            "description": description,
            "parameters": parameters,
            "strict": tool["strict"].flag(),
        }
        is_deferred = tool["defer_loading"].flag() and defers
        return {"type": "function", "function": function, "defer_loading": is_deferred}

    def _register(self, identity: _Identity) -> str:
        """Returns the model's name for a tool. A later tool never takes an earlier one's name."""
        if identity not in self._names:
            name = wanted = identity.joined
            while name in self._identities:
                self._clashes[wanted] += 1
                name = f"{wanted}_{self._clashes[wanted]}"
            self._names[identity], self._identities[name] = name, identity
            self._by_namespace[identity.namespace].append(name)
            for spelling in {name, identity.name, f"{identity.namespace}.{identity.name}"}:
                self._by_spelling[spelling].append(name)
        return self._names[identity]

    def chosen(self, reference: Field) -> list[str]:
        """Returns the model's names for the tools that an entry of `tool_choice` can mean."""
        kind = reference["type"].name()
        if kind.startswith(HOSTED):
            return []
        if kind not in (*_ITEM_TYPES, "namespace"):
            reference["type"].refuse(f"{kind!r} is not a kind of tool")
        return self._meant(kind, reference) or reference.refuse("is not one of the tools")

    def _meant(self, kind: str, reference: Field) -> list[str]:
        if kind == "namespace":
            return self._by_namespace[reference["name"].name()]
        wanted = _Identity.of(kind, reference, reference["namespace"].text())
        if wanted in self._names:
            return [self._names[wanted]]
        return [] if wanted.namespace else self._by_spelling[wanted.name]

    def past_call(self, item: Field) -> Json:
        """Converts a call's item to the `function` of a chat message's call."""
        kind = CALL_TYPES[item["type"].text()]
        identity = _Identity.of(kind, item, item["namespace"].text())
        arguments: object
        if kind == "custom":
            arguments = {"input": item["input"].text()}
        elif kind in BUILT_INS:
            arguments = BUILT_INS[kind].arguments(item)
        elif kind == "tool_search" and isinstance(item["arguments"].value, Mapping):
            arguments = item["arguments"].value
        else:
            arguments = item["arguments"].text()
        return {"name": self._names.get(identity, identity.joined), "arguments": arguments}

    def is_function(self, name: str) -> bool:
        """Whether a call's item holds the arguments as the model writes them, which can stream."""
        return name not in self._identities or self._identities[name].kind == "function"

    def call_item(self, name: str, arguments: str) -> Json:
        """Makes the item of the model's call. `arguments` must be whole, except for a function."""
        identity = self._identities.get(name, _Identity("function", "", name))
        kind, fields = identity.kind, _item_fields(identity.kind, arguments)
        if fields is None:
            # As a call of an unknown function, it gets an error that the model can act on.
            kind, identity, fields = (
                "function",
                identity._replace(name=name),
                {"arguments": arguments},
            )
        if kind in _NAMED:
            fields["name"] = identity.name
        if identity.namespace:
            fields["namespace"] = identity.namespace
        prefix = {"function": "fc", "custom": "ctc"}.get(kind, "tc")
        ids = {"id": f"{prefix}_{uuid4().hex}", "call_id": f"call_{uuid4().hex}"}
        return {**ids, "type": _ITEM_TYPES[kind], **fields}


def _is_callable(tool: Field) -> bool:
    """Whether the model can call this tool, and the client runs it."""
    kind = tool["type"].name()
    if kind.startswith(HOSTED):
        return False
    if kind not in (*_ITEM_TYPES, "namespace"):
        tool["type"].refuse(f"{kind!r} is not a kind of tool that this server knows")
    if kind == "tool_search":
        return tool["execution"].text() == "client"
    if kind == "shell" and tool["environment"]["type"].value not in (None, "local"):
        return False
    callers = [each.value for each in tool["allowed_callers"].items()]
    return not callers or "direct" in callers


def _skills(environment: Field) -> str:
    """Describes the skills that a local shell offers, which are folders of instructions."""
    return "".join(
        f"\nSkill {skill['name'].text()}, in {skill['path'].text()}: {skill['description'].text()}"
        for skill in environment["skills"].items()
    )


def _item_fields(kind: str, arguments: str) -> Json | None:
    """Returns the fields that hold a call's arguments, or None if these do not fit the tool."""
    if kind == "function":
        return {"arguments": arguments}
    text = portable(arguments)
    values = json.loads(text)
    if kind == "tool_search":
        return {"execution": "client", "arguments": values}
    if kind in BUILT_INS:
        return BUILT_INS[kind].item_fields(values)
    return {"input": custom_input(values)}
