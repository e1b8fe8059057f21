"""Splits model output into text and tags. The result does not depend on the size of the deltas."""

import re
from enum import Enum, auto
from typing import NamedTuple

from dsv4_patch.chat.protocol import DSML, THINK_CLOSE, THINK_OPEN
from dsv4_patch.chat.spelling import TAG_MARKER, Spelling

# A longer tag is text. This limits what is held back and scanned again, so the time stays linear.
MAX_TAG_LENGTH = 1024


class Kind(Enum):
    TEXT = auto()
    THINK_OPEN = auto()
    THINK_CLOSE = auto()
    BLOCK_OPEN = auto()
    BLOCK_CLOSE = auto()
    INVOKE_OPEN = auto()
    INVOKE_CLOSE = auto()
    PARAMETER_OPEN = auto()
    PARAMETER_CLOSE = auto()
    # The output ended in the middle of a DSML tag.
    HALF_TAG = auto()


class Token(NamedTuple):
    """A tag, or the text between two tags. This is not one of the model's tokens."""

    kind: Kind
    raw: str
    name: str = ""
    string_attribute: str = ""
    # The tag contains `｜DSML｜`.
    has_marker: bool = False
    # The tag is an invoke or parameter tag with the marker, the right name and the right slash.
    is_well_formed: bool = False
    self_closing: bool = False
    # The model wrote the marker in ordinary tokens, and not as the control token.
    is_plain: bool = False
    # A quote around the name is missing, so the tag counts only if a tool has that name.
    has_broken_name: bool = False

    def as_text(self) -> "Token":
        return Token(Kind.TEXT, self.raw)

    @property
    def is_blank(self) -> bool:
        return self.kind is Kind.TEXT and self.raw.isspace()


OPENER_OF = {
    Kind.BLOCK_CLOSE: Kind.BLOCK_OPEN,
    Kind.INVOKE_CLOSE: Kind.INVOKE_OPEN,
    Kind.PARAMETER_CLOSE: Kind.PARAMETER_OPEN,
}
OPENERS = tuple(OPENER_OF.values())

_MARKER = "｜{1,2}DSML｜{1,2}"
_UNMARKED_NAMES = ("parameter", "invoke", "tool_calls")
_HEAD = (
    rf"<(?P<slash>/?)(?:(?P<marker>{_MARKER}) ?(?P<word>[\w/▁-]{{0,32}})"
    rf"|(?P<unmarked>{'|'.join(_UNMARKED_NAMES)}))"
)
# An attribute never continues past a line end or another marker, so that a broken tag cannot
# include a correct one.
_IN_TAG = rf"(?!{DSML}|{THINK_CLOSE})"
_ATTRIBUTE = rf"""\s+(\w+)\s*=\s*(?:"((?:{_IN_TAG}[^"\n])*)"|'([^'"<>\n]*)'|([\w.-]+))"""
# Nothing is escaped, so in the exact form a key may hold quotes.
_EXACT_ATTRIBUTES = rf' name="(?P<key>(?:{_IN_TAG}.)*?)" string="(?P<string>true|false)">'
_BROKEN_NAME = r' name="?(?P<broken_name>[\w.:-]+)"?>(?=[\r\n])'
_TAG = re.compile(
    rf"{_HEAD}(?:(?P<attributes>(?:{_ATTRIBUTE})*)(?P<end>\s*/?>|(?=\n<))"
    rf"|{_EXACT_ATTRIBUTES}|{_BROKEN_NAME})"
)
_ATTRIBUTES = re.compile(_ATTRIBUTE)
_UNFINISHED_TAG = re.compile(
    rf"{_HEAD}(?:{_ATTRIBUTE})*(?:\s*/?|\s+\w+\s*(?:=\s*(?:{_IN_TAG}.)*)?)"
)
_OPENINGS = (
    THINK_OPEN,
    THINK_CLOSE,
    *(f"<{slash}{name}" for slash in ("", "/") for name in (DSML, f"｜{DSML}", *_UNMARKED_NAMES)),
)
_UNFINISHED_OPENINGS = {opening[:end] for opening in _OPENINGS for end in range(1, len(opening))}


class Lexer:
    def __init__(self, spelling: Spelling | None = None) -> None:
        self._spelling = spelling
        self._held = ""

    def feed(self, delta: str) -> list[Token]:
        if not self._held and "<" not in delta:
            return [Token(Kind.TEXT, delta)] if delta else []
        text, self._held = self._held + delta, ""
        tokens = []
        done = 0
        start = text.find("<")
        while start >= 0:
            tag = _tag_at(text, start)
            if tag:
                if done < start:
                    tokens.append(Token(Kind.TEXT, text[done:start]))
                tokens.append(tag)
                done = start + len(tag.raw)
            elif len(text) - start < MAX_TAG_LENGTH and _may_become_tag(text[start:]):
                text, self._held = text[:start], text[start:]
            start = text.find("<", max(done, start + 1))
        if done < len(text):
            tokens.append(Token(Kind.TEXT, text[done:]))
        return self._with_spelling(tokens)

    def finish(self) -> list[Token]:
        held, self._held = self._held, ""
        if not held:
            return []
        is_half_tag = held.lstrip("</").startswith("｜")
        return self._with_spelling([Token(Kind.HALF_TAG if is_half_tag else Kind.TEXT, held)])

    def _with_spelling(self, tokens: list[Token]) -> list[Token]:
        """Sets `is_plain`. `Spelling` counts markers, so we also ask about those outside a tag."""
        if self._spelling:
            for index, token in enumerate(tokens):
                answers = [self._spelling.next_is_plain() for _ in TAG_MARKER.finditer(token.raw)]
                if answers and answers[0] and TAG_MARKER.match(token.raw):
                    tokens[index] = token._replace(is_plain=token.kind is not Kind.TEXT)
        return tokens


def _may_become_tag(tail: str) -> bool:
    return tail in _UNFINISHED_OPENINGS or _UNFINISHED_TAG.fullmatch(tail) is not None


def _tag_at(text: str, start: int) -> Token | None:
    if text.startswith(THINK_CLOSE, start):
        return Token(Kind.THINK_CLOSE, THINK_CLOSE)
    if text.startswith(THINK_OPEN, start):
        return Token(Kind.THINK_OPEN, THINK_OPEN)
    match = _TAG.match(text, start, start + MAX_TAG_LENGTH)
    if not match:
        return None
    if match["string"]:
        attributes = {"name": match["key"], "string": match["string"]}
    elif match["broken_name"]:
        attributes = {"name": match["broken_name"]}
    else:
        pairs = _ATTRIBUTES.findall(match["attributes"])
        attributes = {key: "".join(spellings) for key, *spellings in pairs}
    word = match["word"] or match["unmarked"] or ""
    has_slash = bool(match["slash"]) or "/" in word
    kind = _kind(word.lower().strip("/"), has_slash, attributes)
    has_marker = bool(match["marker"])
    is_nameless = attributes and "name" not in attributes and kind in OPENER_OF and not has_slash
    if is_nameless or (not has_marker and kind in (Kind.BLOCK_OPEN, Kind.INVOKE_OPEN)):
        return Token(Kind.TEXT, match[0])
    return Token(
        kind,
        match[0],
        name=attributes.get("name", ""),
        string_attribute=attributes.get("string", ""),
        has_marker=has_marker,
        is_well_formed=has_marker
        and word in ("parameter", "invoke")
        and bool(match["slash"]) == (kind in OPENER_OF)
        and match["end"] != "",
        self_closing=match[0].endswith("/>"),
        has_broken_name=bool(match["broken_name"]),
    )


def _kind(word: str, has_slash: bool, attributes: dict[str, str]) -> Kind:
    """Classifies a tag by its shape and first letters, to accept V3.2, V4.1 and misspelt names."""
    if "name" in attributes and not has_slash:
        is_parameter = word.startswith(("p", "arg")) or "string" in attributes
        return Kind.PARAMETER_OPEN if is_parameter else Kind.INVOKE_OPEN
    if word.startswith("inv"):
        return Kind.INVOKE_CLOSE
    if word.startswith("par"):
        return Kind.PARAMETER_CLOSE
    if not has_slash:
        return Kind.BLOCK_OPEN
    names_block = any(stem in word for stem in ("call", "tool", "func"))
    return Kind.BLOCK_CLOSE if names_block else Kind.PARAMETER_CLOSE
