"""Finds a statement or an expression in upstream's code, whatever its layout.

A *form* is Python source in which `...` stands for any one expression, or for any run of arguments
or statements. A call with `...` among its arguments may also have more keywords than the form, and
an import may have more names. Where Python takes only a name, `_` stands for any target.
"""

import ast
from collections.abc import Iterable, Sequence
from functools import cache

# These say nothing about what the code does.
_IGNORED_FIELDS = ("ctx", "kind", "type_comment", "type_params", "annotation", "returns")


def contains(code: Iterable[ast.AST], form: str) -> bool:
    sought = _parse(form)
    nodes = (node for each in code for node in ast.walk(each))
    return any(type(node) is type(sought) and _matches(sought, node) for node in nodes)


@cache
def _parse(form: str) -> ast.AST:
    (statement,) = ast.parse(form).body
    return statement.value if isinstance(statement, ast.Expr) else statement


def _matches(form: object, found: object) -> bool:
    if _is_wildcard(form):
        return True
    if type(form) is not type(found):
        return False
    if isinstance(form, list) and isinstance(found, list):
        return _matches_in_order(form, found)
    if not isinstance(form, ast.AST):
        return form == found
    for name, expected in ast.iter_fields(form):
        if name not in _IGNORED_FIELDS and not _matches_field(form, name, expected, found):
            return False
    return True


def _matches_field(form: ast.AST, name: str, expected: object, found: object) -> bool:
    actual = getattr(found, name, None)
    is_call = isinstance(form, ast.Call) and name == "keywords"
    is_import = isinstance(form, ast.ImportFrom) and name == "names"
    if not (is_call or is_import):
        return _matches(expected, actual)
    assert isinstance(expected, list)
    assert isinstance(actual, list)
    may_have_more = is_import or any(map(_is_wildcard, getattr(form, "args", ())))
    has_all = all(any(_matches(each, other) for other in actual) for each in expected)
    return has_all and (may_have_more or len(expected) == len(actual))


def _matches_in_order(forms: Sequence[object], found: Sequence[object]) -> bool:
    if not forms:
        return not found
    first, *rest = forms
    if _is_wildcard(first):
        return any(_matches_in_order(rest, found[start:]) for start in range(len(found) + 1))
    return bool(found) and _matches(first, found[0]) and _matches_in_order(rest, found[1:])


def _is_wildcard(form: object) -> bool:
    node = form.value if isinstance(form, ast.Expr) else form
    if isinstance(node, ast.Name):
        return node.id == "_"
    return isinstance(node, ast.Constant) and node.value is Ellipsis
