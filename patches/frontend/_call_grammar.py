"""The DSML grammar that some releases enforce after the reasoning, which we keep."""

import copy
from typing import Any

from dsv4_patch.apis.grammar_size import check_grammar_size
from dsv4_patch.chat.fields import Field

_FORMATS = ("structured_outputs", "response_format", "text")


def use_call_grammar(request: Any, parser_class: Any, tokenizer: Any) -> bool:
    """Gives the request the release's grammar for its tools, if there is one that compiles.

    The parser is tried on a copy, since without one it asks for calls in JSON, which V4 was not
    trained on, and it always lets BOS and EOS into the text.
    """
    if not hasattr(getattr(parser_class, "tool_parser_cls", parser_class), "get_structural_tag"):
        return False
    trial = request.model_copy()
    trial.structured_outputs = copy.copy(request.structured_outputs)
    try:
        parser_class(tokenizer, request.tools).adjust_request(request=trial)
        grammar = _structural_tag(trial)
        if grammar in (None, _structural_tag(request)):
            return False
        from xgrammar import Grammar

        check_grammar_size(Field({"structural_tag": grammar}))
        Grammar.from_structural_tag(grammar)
    except Exception:
        # Tools that it cannot express, or not in time, are no reason to refuse: the prompt can
        # open the call.
        return False
    drop_answer_format(request)
    request.structured_outputs = trial.structured_outputs
    return True


def drop_answer_format(request: Any) -> None:
    """A grammar for the answer would not let a call through."""
    for name in type(request).model_fields.keys() & _FORMATS:
        setattr(request, name, None)


def _structural_tag(request: Any) -> str | None:
    return getattr(request.structured_outputs, "structural_tag", None)
