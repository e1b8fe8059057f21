"""Parses the replies of `/v1/chat/completions/batch` like those of single chat completions."""

from dsv4_patch.apis.chat_reply import ChoiceParser
from dsv4_patch.apis.sample_turn import BATCH
from dsv4_patch.overlay import Moment
from dsv4_patch.overlay.evidence import Evidence, NeverMentions, lacks
from dsv4_patch.patches._adapters.api_requests import ApiRequest
from dsv4_patch.patches._adapters.serving import (
    AsyncMethod,
    EngineServing,
    HttpApp,
    HttpRequest,
    is_chat_response,
)
from dsv4_patch.patches.frontend._chat import parsed_response
from dsv4_patch.patches.frontend._declaration import frontend_patch
from dsv4_patch.patches.frontend._probe import fault_in
from dsv4_patch.patches.frontend._turn import Turn

_BATCH = "vllm.entrypoints.openai.chat_completion.batch_serving:OpenAIServingChatBatch"
_NO_ENDPOINT = Evidence(
    "this vllm has no batch endpoint for chat completions",
    lacks(_BATCH),
    NeverMentions("vllm.entrypoints", BATCH.path),
)

patch = frontend_patch(
    "batch-chat",
    symptom="the batch endpoint ends the reasoning at a tag that the model only quoted.",
    upstream="none",
    not_needed_if=(_NO_ENDPOINT,),
    builds_on=("chat-completions",),
)
patch.assumes(f"{_BATCH}.chat_completion_full_generator_batch")


@patch.wraps(f"{_BATCH}.create_batch_chat_completion")
async def parse_each_reply(
    stock: AsyncMethod,
    serving: EngineServing,
    request: ApiRequest,
    raw_request: HttpRequest | None = None,
) -> object:
    turn = Turn.of(serving, is_forced=False)
    if not turn.parses_reply:
        return await stock(serving, request, raw_request)
    raw = request.model_copy(update={"echo": False})
    with turn.as_current():
        response = await stock(turn.without_parsers(serving), raw, raw_request)
    if not is_chat_response(response):
        return response

    def parser_of(conversation: int) -> ChoiceParser:
        return ChoiceParser(turn.reply_options(request, conversation))

    return parsed_response(response, turn, parser_of)


@patch.probes(Moment.APP_BUILT, is_whole_fault=False)
def try_a_turn(app: HttpApp) -> str | None:
    return fault_in(BATCH, app)
