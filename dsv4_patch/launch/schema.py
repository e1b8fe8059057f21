"""Reads vllm's flags, and the config classes of vllm and vllm-ascend, from their syntax trees."""

import ast
import re
from collections.abc import Iterable, Iterator
from itertools import permutations
from typing import NamedTuple

# The annotation of each field, by class and field name.
Classes = dict[str, dict[str, str]]
# Our annotation for a switch that has no --no- form.
_ONLY_ON = "bool[store]"


class Flag(NamedTuple):
    # The type annotation of the field that the flag sets. Empty if the source does not say.
    annotation: str

    @property
    def is_switch(self) -> bool:
        return types_in(self.annotation) == {"bool"}

    @property
    def is_scalar(self) -> bool:
        return types_in(self.annotation) in ({"int"}, {"float"}, {"str"})


def types_in(annotation: str) -> set[str]:
    """The outermost types in an annotation, except None."""
    bare = re.sub(r"(?:SkipValidation|Optional)\[(.*)\]", r"\1", annotation.replace("'", ""))
    return {each.strip() for each in re.sub(r"\[.*\]", "", bare).split("|")} - {"None", ""}


def classes_in(modules: Iterable[ast.AST]) -> Classes:
    return {
        node.name: {
            ast.unparse(field.target): ast.unparse(field.annotation)
            for field in node.body
            if isinstance(field, ast.AnnAssign)
        }
        for module in modules
        for node in ast.iter_child_nodes(module)
        if isinstance(node, ast.ClassDef)
    }


def strings_in(node: ast.AST) -> set[str]:
    constants = (each.value for each in ast.walk(node) if isinstance(each, ast.Constant))
    return {each for each in constants if isinstance(each, str) and each.isidentifier()}


def flags_in(modules: list[ast.AST], configs: Classes, has_inverses: bool) -> dict[str, Flag]:
    """Finds the flags. `has_inverses` means each --enable-x has a --disable-x, and the reverse."""
    flags = {name: flag for module in modules for name, flag in _added_flags(module, configs)}
    for name, fields in classes_in(modules).items():
        if name.endswith("FrontendArgs"):
            flags |= {f"--{key.replace('_', '-')}": Flag(kind) for key, kind in fields.items()}
    switches = [n for n, flag in flags.items() if flag.is_switch and flag.annotation != _ONLY_ON]
    opposites = [f"--no-{name[2:]}" for name in switches if name.startswith("--")]
    opposites += filter(None, map(inverse_of, switches if has_inverses else ()))
    return flags | dict.fromkeys(opposites, Flag("bool"))


def inverse_of(flag: str) -> str | None:
    """Turns --enable-x into --disable-x, and the reverse."""
    for one, other in permutations(("--enable-", "--disable-")):
        if flag.startswith(one):
            return other + flag.removeprefix(one)
    return None


def _added_flags(module: ast.AST, configs: Classes) -> Iterator[tuple[str, Flag]]:
    calls, owners = [], {}
    for node in ast.walk(module):
        if isinstance(node, ast.Call) and getattr(node.func, "attr", "") == "add_argument":
            calls.append(node)
        elif isinstance(node, ast.Assign) and (
            owner := re.fullmatch(r"get_kwargs\((\w+)\)", ast.unparse(node.value))
        ):
            owners[ast.unparse(node.targets[0])] = owner[1]
    for call in calls:
        options = {each.arg: ast.unparse(each.value) for each in call.keywords}
        annotation = options.get("type", "")
        if field := re.search(r"(\w+)\['(\w+)'\]", options.get(None, "")):
            annotation = configs.get(owners.get(field[1], ""), {}).get(field[2], "")
        if "nargs" in options:
            annotation = ""
        elif "store_" in options.get("action", ""):
            annotation = _ONLY_ON
        elif "BooleanOptionalAction" in options.get("action", ""):
            annotation = "bool"
        for name in (ast.unparse(each).strip("'") for each in call.args):
            if name.startswith("-"):
                yield name, Flag(annotation)
