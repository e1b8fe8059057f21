"""Expands a shell word, as far as that can be done without running anything."""

import ast
import operator
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from tree_sitter import Node

from dsv4_patch.launch.shell.scope import Scope
from dsv4_patch.launch.shell.syntax import text_of
from dsv4_patch.launch.shell.unknown import origins, unknown

# Linux's limit on one argument. Without a limit, repeating `a=$a$a` would fill the memory.
_LONGEST_VALUE = 128 * 1024
_SIMPLE = re.compile(r"\$\{(\w+|[@*])(\[[@*]\])?(?:(:?)([-=+?])(.*))?\}", re.DOTALL)
_OPERATORS: dict[type, Callable[[int, int], int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: lambda left, right: int(left / right),
    ast.Mod: lambda left, right: left - right * int(left / right),
}


class _Piece(NamedTuple):
    text: str
    # True for an expansion outside quotes, which the shell splits at white space.
    splits: bool = False


_BREAK = _Piece(" ", splits=True)


class Words:
    def __init__(self) -> None:
        self.mentioned: set[str] = set()

    def split(self, node: Node, scope: Scope) -> list[str]:
        """Expands a word into the arguments that a command would get."""
        words: list[list[str]] = [[]]
        for piece in self._pieces(node, scope, is_quoted=False):
            first, *others = re.split(r"[ \t\n]+", piece.text) if piece.splits else [piece.text]
            if first or not piece.splits:
                words[-1].append(first)
            words += ([each] if each else [] for each in others)
        return ["".join(word) for word in words if word]

    def whole(self, node: Node, scope: Scope) -> str:
        """Expands a word as the value of an assignment, which is never split."""
        return "".join(piece.text for piece in self._pieces(node, scope, is_quoted=False))

    def _pieces(self, node: Node, scope: Scope, is_quoted: bool) -> Iterator[_Piece]:
        text = text_of(node)
        if node.type in ("concatenation", "command_name"):
            for child in node.children:
                yield from self._pieces(child, scope, is_quoted)
        elif node.type == "string":
            yield from self._double_quoted(node, scope)
        elif node.type == "raw_string":
            yield _Piece(text[1:-1])
        elif node.type in ("simple_expansion", "expansion"):
            for index, value in enumerate(self._expand(node, scope)):
                if index:
                    yield _BREAK
                yield _Piece(value, splits=not is_quoted)
        elif node.type == "arithmetic_expansion":
            yield _Piece(self._calculate(text, scope))
        elif node.type in ("word", "number", "$") or not node.is_named:
            home = scope.inherited.get("HOME", "~")
            unescaped = re.sub(r"\\(\n|(.))", lambda found: found[2] or "", text)
            yield _Piece(home + unescaped[1:] if text.startswith("~/") else unescaped)
        else:
            self.mentioned.update(re.findall(r"\$\{?(\w+)", text))
            # Only the program is named, since its arguments may hold a secret.
            yield _Piece(unknown(f"$({''.join(re.findall(r'[A-Za-z0-9_./-]+', text)[:1])}...)"))

    def _double_quoted(self, node: Node, scope: Scope) -> Iterator[_Piece]:
        source, start = node.text or b"", 1
        expansions = [each for each in node.named_children if each.type != "string_content"]
        if not re.fullmatch(rb'"\$(@|\{@\}|\{\w+\[@\]\})"', source):
            yield _Piece("")
        for child in (*expansions, None):
            # The parser counts the white space before an expansion as part of it.
            begin = child.end_byte - len((child.text or b"").lstrip()) if child else 0
            literal = source[start : begin - node.start_byte if child else -1].decode()
            if literal:
                yield _Piece(re.sub(r'\\(\n|([$`"\\]))', lambda found: found[2] or "", literal))
            if child:
                yield from self._pieces(child, scope, is_quoted=True)
                start = child.end_byte - node.start_byte

    def _expand(self, node: Node, scope: Scope) -> tuple[str, ...]:
        text = text_of(node).strip()
        self.mentioned.update(re.findall(r"\$\{?(\w+)", text))
        form = _SIMPLE.fullmatch(text if text[1] == "{" else f"${{{text[1:]}}}")
        if not form:
            return (unknown("$" + "".join(re.findall(r"\w+", text)[:1])),)
        name, is_array, colon, action, _ = form.groups()
        values = scope.look_up(name)
        if values and not is_array and name not in "@*":
            values = values[:1]
        if values and sum(map(len, values)) + len(values) > _LONGEST_VALUE:
            return (unknown(f"${name}"),)
        if not action or action == "?" or (values is None and scope.unread):
            return (unknown(f"${name}"),) if values is None else values
        if values and origins(values[0]):
            return (unknown(f"${name}"),)
        is_set = bool(values) and bool(not colon or any(values or ()))
        if is_set != (action == "+"):
            return values or ()
        alternative = "".join(self.whole(each, scope) for each in node.children[3:-1])
        if action == "=":
            scope.assign(name, alternative)
        return (alternative,)

    def _calculate(self, text: str, scope: Scope) -> str:
        def evaluate(node: Any) -> int:
            if isinstance(node, ast.BinOp):
                return _OPERATORS[type(node.op)](evaluate(node.left), evaluate(node.right))
            if isinstance(node, ast.Name):
                name = node.id.removeprefix("_")
                self.mentioned.add(name)
                (value,) = scope.look_up(name) or ()
                return int(value[:20])
            return operator.index(node.value)

        expression = re.sub(r"\$\{?(\w+)\}?", r"_\1", text.strip()[1:])
        try:
            return str(evaluate(ast.parse(expression, mode="eval").body))
        except (SyntaxError, LookupError, ValueError, ArithmeticError, AttributeError, TypeError):
            return unknown("$((...))")
