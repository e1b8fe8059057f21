"""Finding the statements that a patch relies on."""

import ast

import pytest

from dsv4_patch.overlay.statements import contains

CODE = ast.parse(
    """
from a.b import c, d as e

def step(self, tables):
    "self.hidden(1)"
    # self.hidden(2)
    for group in tables:
        if ready:
            self.lengths[:n] += 1
    return self.run(
        tables, 3,  # why
        fast=True, size=len(tables),
    )
"""
)


@pytest.mark.parametrize(
    "form",
    [
        "self.lengths[:n] += 1",
        "...[...] += ...",
        "self.run(...)",
        "self.run(tables, ...)",
        "self.run(..., 3, ...)",
        "....run(..., size=len(...))",
        "self.run(tables, 3, size=..., fast=True)",
        "from a.b import c",
        "for _ in tables: ...",
    ],
)
def test_found(form):
    assert contains([CODE], form)


@pytest.mark.parametrize(
    "form",
    [
        "self.lengths[:n] -= 1",
        "self.lengths[:n] += True",
        "self.hidden(...)",
        "self.run(3, ...)",
        "self.run(tables, 3)",
        "self.run(..., fast=False)",
        "self.run(..., slow=...)",
        "run(...)",
        "from a.b import d",
        "step",
    ],
)
def test_not_found(form):
    assert not contains([CODE], form)


def test_any_statement_is_found_with_any_of_its_expressions_left_out(rng):
    with open(ast.__file__) as file:
        module = ast.parse(file.read())
    simple = [node for node in ast.walk(module) if isinstance(node, ast.Assign | ast.Return)]

    class LeaveOut(ast.NodeTransformer):
        def visit_Attribute(self, node):
            is_left_out = isinstance(node.ctx, ast.Load) and rng.random() < 0.5
            return ast.Constant(...) if is_left_out else self.generic_visit(node)

        def visit_JoinedStr(self, node):
            return node

    for statement in rng.sample(simple, 40):
        form = ast.unparse(LeaveOut().visit(ast.parse(ast.unparse(statement))))
        assert contains([statement], form), form
