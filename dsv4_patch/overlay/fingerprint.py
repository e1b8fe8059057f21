"""Fingerprints of code that ignore comments, docstrings, layout and the version of Python."""

import ast
import hashlib
from collections.abc import Sequence


def fingerprint(definitions: Sequence[ast.AST]) -> str:
    return hashlib.sha256(_spell(list(definitions)).encode()).hexdigest()[:16]


def _spell(node: object) -> str:
    """Serialises a node. `ast.dump` would differ from one Python to the next."""
    if isinstance(node, ast.JoinedStr):
        return f"JoinedStr({_spell_format_string(node)})"
    if isinstance(node, ast.Constant):
        return ascii(node.value)
    if isinstance(node, ast.AST):
        # Newer Pythons add fields, which are empty for code that older ones can parse.
        fields = ((name, _spell(value)) for name, value in ast.iter_fields(node) if value)
        return f"{type(node).__name__}({','.join(f'{name}={text}' for name, text in fields)})"
    if isinstance(node, list):
        return f"[{','.join(_spell(item) for item in node if not _is_docstring(item))}]"
    return ascii(node)


def _spell_format_string(node: ast.JoinedStr) -> str:
    """Serialises an f-string. Pythons differ in how they cut its text into constants."""
    return "".join(
        str(part.value).encode("unicode_escape").decode()
        if isinstance(part, ast.Constant)
        else f"\0{_spell(part)}\0"
        for part in node.values
    )


def _is_docstring(node: object) -> bool:
    return (
        isinstance(node, ast.Expr)
        and isinstance(node.value, ast.Constant)
        and isinstance(node.value.value, str)
    )
