"""Registers ops with torch's dispatcher, as the real extensions do."""

import ast
import re

import torch

from dsv4_twin import ledger

_LITERAL = r'"(?:[^"\\]|\\.)*"'
_DEFINITION = re.compile(rf"ops\.def\(((?:\s*{_LITERAL})+)\s*\)", re.DOTALL)


def schemas_in(binding_source):
    """Reads the ops' schemas from csrc/torch_binding.cpp, so that calls must fit the release."""
    for literals in _DEFINITION.findall(binding_source.replace("\\\n", "")):
        yield "".join(map(ast.literal_eval, re.findall(_LITERAL, literals)))


class Namespace:
    """An op that is defined and not implemented raises when it is called."""

    def __init__(self, name, schemas):
        self._library = torch.library.Library(name, "FRAGMENT")
        self.ops = getattr(torch.ops, name)
        self.names = [self._library.define(schema) for schema in schemas]

    def implement(self, name, function, traceable=False):
        """`function` gets every argument by name. If traceable, it also runs on fake tensors."""
        arguments = getattr(self.ops, name).default._schema.arguments
        defaults = {each.name: each.default_value for each in arguments}

        def by_name(*args, **kwargs):
            return function(**defaults | dict(zip(defaults, args, strict=False)) | kwargs)

        def launch(*args, **kwargs):
            result = by_name(*args, **kwargs)
            ledger.launched(name, (args, kwargs, result))
            return result

        self._library.impl(name, launch, "CPU")
        if traceable:
            self._library.impl(name, by_name, "Meta")
