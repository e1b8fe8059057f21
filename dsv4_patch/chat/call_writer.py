"""Writes one call's arguments as JSON, piece by piece."""

from dsv4_patch.chat.lexer import Token
from dsv4_patch.chat.reply import Event, Part
from dsv4_patch.chat.schema import ToolSchema
from dsv4_patch.chat.values import WRAPPER_KEYS, escape, is_string, object_in, typed_value

# This ends the arguments of a cut-off call. Clients repair JSON that is only unfinished, and run
# the call. They reject a wrong bracket. For clients that count depth, the braces keep it open.
CUT_OFF = "]{{"


class CallWriter:
    """Writes one call. The closing brace comes last, so a cut-off call is never valid JSON."""

    def __init__(self, name: str, schema: ToolSchema | None, events: list[Event]) -> None:
        self.name = name
        self.has_parameters = False
        # Whether a value is not what its `string` attribute says, or the arguments were wrapped.
        self.is_repaired = False
        self._schema = schema
        self._events = events
        self._comma = ""
        # A value that cannot be streamed, because it is not a string or may wrap all the arguments.
        self._held: tuple[Token, list[str]] | None = None
        self._may_be_wrapper = False
        self._in_string = False

    def open_parameter(self, opener: Token) -> None:
        first = not self.has_parameters
        if first:
            self._start()
        self.has_parameters = True
        self._write_held()
        key, attribute = opener.name, opener.string_attribute
        self._may_be_wrapper = first and key in WRAPPER_KEYS and not self._declares(key)
        if is_string(attribute, self._types(key)) and not self._may_be_wrapper:
            self._write_member(key, '"')
            self._in_string = True
        else:
            self._held = (opener, [])

    def write_value(self, text: str) -> None:
        if self._held:
            self._held[1].append(text)
        elif text:
            self._write(escape(text))

    def close_parameter(self) -> None:
        if not self._held:
            self._write('"')
            self._in_string = False
        elif not self._may_be_wrapper:
            self._write_held()

    def close(self) -> None:
        if not self.has_parameters:
            self._start()
        unwrapped = self._held and object_in("".join(self._held[1]), self._declares)
        if unwrapped:
            self.is_repaired = True
        else:
            self._write_held()
        self._end(unwrapped or "{}")

    def abandon(self) -> None:
        """Makes the arguments sent so far invalid, because the call will never be complete."""
        if self.has_parameters:
            self._write(f'"{CUT_OFF}' if self._in_string else CUT_OFF)

    def close_with_body(self, text: str) -> bool:
        """Ends a call that has a JSON object in place of parameters. False if `text` is not one."""
        arguments = object_in(text, self._declares)
        if arguments:
            self._start()
            self._end(arguments)
        return bool(arguments)

    def _declares(self, key: str) -> bool:
        # Without a schema we cannot know that a key is a wrapper, so it is passed on as written.
        return self._schema is None or self._schema.declares(key)

    def _types(self, key: str) -> frozenset[str]:
        return self._schema.types_of(key) if self._schema else frozenset()

    def _start(self) -> None:
        self._events.append(Event(Part.CALL_START, self.name))
        # Send the brace at once: clients treat empty arguments as {}, and run the call.
        self._write("{")

    def _end(self, arguments: str) -> None:
        self._write(arguments[1:])
        self._events.append(Event(Part.CALL_END))

    def _write_held(self) -> None:
        if self._held:
            (opener, pieces), self._held = self._held, None
            text, attribute = "".join(pieces), opener.string_attribute
            value = typed_value(text, attribute, self._types(opener.name))
            self.is_repaired |= value[0] != '"' if attribute == "true" else value != text.strip()
            self._write_member(opener.name, value)

    def _write_member(self, key: str, value: str) -> None:
        self._write(f'{self._comma}"{escape(key)}": {value}')
        self._comma = ", "

    def _write(self, text: str) -> None:
        self._events.append(Event(Part.ARGUMENTS, text))
