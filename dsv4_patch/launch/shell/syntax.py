"""Parses a script with tree-sitter's grammar for bash."""

import re
from collections.abc import Iterator
from itertools import pairwise

import tree_sitter_bash
from tree_sitter import Language, Node, Parser

_PARSER = Parser(Language(tree_sitter_bash.language()))
_LINE_END = re.compile(rb"[ \t]*[#\n]")


def parse(text: str) -> Node:
    # A last line may end in a backslash.
    source = f"{text}\n\n".encode()
    root = _PARSER.parse(source).root_node
    # The grammar reads a line `A=1 B=2` as the start of the next line's command.
    ends = [end for end in sorted(_second_assignments(root)) if _LINE_END.match(source, end)]
    parts = (source[start:end] for start, end in pairwise([0, *ends, len(source)]))
    return _PARSER.parse(b";".join(parts)).root_node if ends else root


def first_error(node: Node) -> Node | None:
    while inner := [each for each in node.children if each.has_error]:
        node = inner[0]
    return node if node.has_error else None


def text_of(node: Node) -> str:
    return (node.text or b"").decode()


def _second_assignments(root: Node) -> Iterator[int]:
    nodes = [root]
    while nodes:
        children = nodes.pop().named_children
        nodes += children
        for before, node in pairwise(children):
            if before.type == node.type == "variable_assignment":
                yield node.end_byte
