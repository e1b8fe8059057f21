"""Keeps the grammar for DSML tool calls that some vllm releases enforce after the reasoning."""

import copy

from dsv4_patch.apis.grammar_size import check_grammar_size
from dsv4_patch.chat.fields import Field
from dsv4_patch.chat.tokenizer import HfTokenizer
from dsv4_patch.patches._adapters.api_requests import ToolRequest, declares
from dsv4_patch.patches._adapters.serving import may_have_call_grammar, structural_tag


def use_call_grammar(request: ToolRequest, parser_class: type, tokenizer: HfTokenizer) -> bool:
    """Gives the request vllm's grammar for its tools. Returns False if there is no usable one.

    vllm's parser works on a copy of the request, because it also makes changes that we do not want.
    It lets BOS and EOS into the text. If it has no grammar, it asks for calls in JSON, which V4
    was not trained on.
    """
    if not may_have_call_grammar(parser_class):
        return False
    trial = request.model_copy()
    trial.structured_outputs = copy.copy(request.structured_outputs)
    try:
        parser_class(tokenizer, request.tools).adjust_request(request=trial)
        grammar = structural_tag(trial)
        if grammar in (None, structural_tag(request)):
            return False
        from xgrammar import Grammar

        check_grammar_size(Field({"structural_tag": grammar}))
        Grammar.from_structural_tag(grammar)
    except Exception:
        # The grammar cannot express these tools, or would take too long to compile. The request
        # can still be served, because the prompt can open the call.
        return False
    drop_answer_format(request)
    request.structured_outputs = trial.structured_outputs
    return True


def drop_answer_format(request: ToolRequest) -> None:
    """Removes the request's format for the answer, whose grammar would not allow a tool call."""
    for name in ("structured_outputs", "response_format", "text"):
        if declares(request, name):
            setattr(request, name, None)
