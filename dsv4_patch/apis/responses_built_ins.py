"""The Responses tools that OpenAI defines and the client runs: the shells and `apply_patch`.

A request only names them, because OpenAI's models know them. DeepSeek-V4 gets them as functions.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from dsv4_patch.apis import Json
from dsv4_patch.chat.fields import Field

_TYPES = {"string": str, "integer": int, "array": list, "object": dict}
_STRINGS = {"type": "array", "items": {"type": "string"}}
_TIMEOUT = {"type": "integer", "description": "The time limit, in milliseconds."}


@dataclass(frozen=True)
class BuiltIn:
    description: str
    properties: Mapping[str, Json]
    required: tuple[str, ...]
    # The field of a call's item that holds the arguments.
    holder: str
    # What the API requires in that field, and the model need not write.
    implied: Json = field(default_factory=dict)

    @property
    def parameters(self) -> Json:
        return {"type": "object", "properties": self.properties, "required": list(self.required)}

    def item_fields(self, arguments: Json) -> Json | None:
        """Returns the fields of a call's item, or None if clients could not read the arguments."""
        given = {name: value for name, value in arguments.items() if value is not None}
        needs_diff = self.holder == "operation" and given.get("type") != "delete_file"
        required = {*self.required, *(["diff"] if needs_diff else [])}
        if not required <= given.keys() <= self.properties.keys():
            return None
        are_valid = all(_fits(value, self.properties[name]) for name, value in given.items())
        return {self.holder: self.implied | given} if are_valid else None

    def arguments(self, item: Field) -> Json:
        """Reads a past call. Clients reorder the keys, and the model follows the schema's order."""
        sent = item[self.holder].object()
        given = (name for name in self.properties if sent.get(name) is not None)
        return {name: sent[name] for name in given if sent[name] != self.implied.get(name)}


def _fits(value: Any, schema: Json) -> bool:
    if type(value) is not _TYPES[schema["type"]] or value not in schema.get("enum", [value]):
        return False
    inside = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return all(isinstance(each, str) for each in inside)


BUILT_INS = {
    "shell": BuiltIn(
        "Runs shell commands, one after the other, and returns the output and exit code of each.",
        {
            "commands": _STRINGS | {"description": "Each is a whole command line."},
            "timeout_ms": _TIMEOUT,
            "max_output_length": {"type": "integer", "description": "In characters."},
        },
        required=("commands",),
        holder="action",
    ),
    "local_shell": BuiltIn(
        "Runs one program and returns its output.",
        {
            "command": _STRINGS | {"description": "The program, and then each of its arguments."},
            "working_directory": {"type": "string"},
            "timeout_ms": _TIMEOUT,
            "env": {"type": "object", "additionalProperties": {"type": "string"}},
            "user": {"type": "string"},
        },
        required=("command",),
        holder="action",
        implied={"type": "exec", "env": {}},
    ),
    "apply_patch": BuiltIn(
        "Creates, changes or deletes one file.",
        {
            "type": {"type": "string", "enum": ["create_file", "update_file", "delete_file"]},
            "path": {"type": "string"},
            "diff": {
                "type": "string",
                "description": "For create_file: every line of the file, with + before it. For "
                "update_file: one or more hunks. A hunk begins with a line @@, and has no line "
                "numbers. Each of its lines begins with a space (unchanged), - (removed) or + "
                "(added). Give about three unchanged lines before and after each change. Leave "
                "this out for delete_file.",
            },
        },
        required=("type", "path"),
        holder="operation",
    ),
}


def shell_result(item: Field) -> list[str]:
    """Returns the text of a `shell_call_output` item, with one part for each command."""
    return [_command_result(each) for each in item["output"].items()]


def _command_result(result: Field) -> str:
    outcome, errors = result["outcome"], result["stderr"].text()
    code = outcome["exit_code"].value
    ending = "[timed out]" if outcome["type"].value == "timeout" else f"[exit code {code}]"
    return "\n".join(
        filter(None, (result["stdout"].text(), errors and f"[stderr]\n{errors}", ending))
    )


def patch_result(item: Field) -> list[str]:
    """Returns the text of an `apply_patch_call_output` item."""
    return list(filter(None, (f"[{item['status'].text() or 'completed'}]", item["output"].text())))
