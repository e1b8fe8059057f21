"""Refuses the fields of a chat or Messages request that ask for what this server cannot do.

vllm accepts any field that it does not know, and ignores it. That is harmless for a label or a
hint, such as `metadata` or `service_tier`. Without one of the fields here, the client would not get
the reply that it asked for.
"""

from collections.abc import Collection

from dsv4_patch.chat.fields import Field

_NO_TOOLS_OF_ITS_OWN = "this server runs no tools of its own; send yours in tools"
_TEXT_ONLY = "DeepSeek-V4 writes text only"
_IN_CHAT = {
    "audio": _TEXT_ONLY,
    "documents": "DeepSeek-V4's prompts have no place for them; put them into a message",
    "functions": "this old field is not supported; use tools",
    "moderation": "this server has no moderation",
    "web_search_options": _NO_TOOLS_OF_ITS_OWN,
}
_IN_MESSAGES = {
    "compaction": "this server does not compact conversations",
    "container": _NO_TOOLS_OF_ITS_OWN,
    "mcp_servers": _NO_TOOLS_OF_ITS_OWN,
    "thread": "this server keeps no threads; send the whole conversation",
}
# Fields of vllm's own chat API, which only some releases have.
_IN_SOME_RELEASES = (
    "logits_processors",
    "logprob_token_ids",
    "return_prompt_text",
    "return_token_offsets",
    "watermarking",
)
_OLD_GRAMMARS = ("guided_choice", "guided_grammar", "guided_json", "guided_regex", "structural_tag")


def check_chat_fields(request: Field, declared: Collection[str]) -> None:
    """`declared` has the fields of this release's chat request."""
    _refuse_any(request, _IN_CHAT)
    for modality in request["modalities"].items():
        if modality.value != "text":
            modality.refuse(_TEXT_ONLY)
    if request["function_call"].value not in (None, "none", "auto"):
        request["function_call"].refuse("this old field is not supported; use tool_choice")
    for name in (*_IN_SOME_RELEASES, *_OLD_GRAMMARS):
        if name not in declared and request[name].value:
            way_out = "; use structured_outputs" if name in _OLD_GRAMMARS else ""
            request[name].refuse(f"this release of vllm does not have this field{way_out}")


def check_messages_fields(request: Field) -> None:
    _refuse_any(request, _IN_MESSAGES)
    if request["n"].value not in (None, 1):
        request["n"].refuse("a message has only one reply")
    if request["resumption"]["type"].value == "enabled":
        request["resumption"].refuse("this server cannot resume a reply")
    if (budget := request["output_config"]["task_budget"]).given:
        budget.refuse("DeepSeek-V4 cannot be told of a budget for a task; use max_tokens")
    for edit in request["context_management"]["edits"].items():
        # Claude Code sends this edit in every request. Thinking stays, so that the prefix does.
        if not (kind := edit["type"].name()).startswith("clear_thinking_"):
            # Claude Code knows these words, and then stops asking.
            edit.refuse(f"does not support the `{kind[:64]}` context management strategy")


def _refuse_any(request: Field, causes: dict[str, str]) -> None:
    for name, cause in causes.items():
        # An empty object turns a feature on with its defaults.
        if request[name].value not in (None, False, []):
            request[name].refuse(cause)
