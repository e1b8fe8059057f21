"""`/v1/chat/completions/batch`, whose replies are read as those of single conversations."""

from collections.abc import Callable
from typing import Any

from dsv4_patch.apis.chat_reply import ChoiceParser
from dsv4_patch.patches.frontend._chat import parsed_response
from dsv4_patch.patches.frontend._declaration import frontend_patch
from dsv4_patch.patches.frontend._turn import Turn

_BATCH = "vllm.entrypoints.openai.chat_completion.batch_serving:OpenAIServingChatBatch"

patch = frontend_patch(
    "batch-chat",
    symptom="the batch endpoint splits reasoning from content where the model only quoted a tag.",
    upstream="none",
    needed_with="vllm.tokenizers.deepseek_v4",
    builds_on=("chat-completions",),
)
patch.assumes(f"{_BATCH}.chat_completion_full_generator_batch")


@patch.wraps(f"{_BATCH}.create_batch_chat_completion")
async def read_each_reply(
    stock: Callable[..., Any], serving: Any, request: Any, raw_request: Any = None
) -> Any:
    turn = Turn.of(serving, is_forced=False)
    if not turn.reads_reply:
        return await stock(serving, request, raw_request)
    raw = request.model_copy(update={"echo": False})
    with turn.begun():
        response = await stock(turn.without_parsers(serving), raw, raw_request)
    if not hasattr(response, "choices"):
        return response

    def parser_of(conversation: int) -> ChoiceParser:
        return ChoiceParser(turn.reply_options(request, conversation))

    return parsed_response(response, turn, parser_of)
