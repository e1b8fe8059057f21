"""The declaration that front-end patches share, and the vllm symbols that several of them edit."""

from dsv4_patch.overlay import Patch
from dsv4_patch.patches._servers import speaks_v4

PACKAGE = __name__.rpartition(".")[0]

_OPENAI = "vllm.entrypoints.openai"
SERVING = (
    "vllm.entrypoints.serve.engine.serving:BaseServing"
    f" | {_OPENAI}.engine.serving:OpenAIServing"
    f" | {_OPENAI}.serving_engine:OpenAIServing"
)
SERVING_CHAT = (
    f"{_OPENAI}.chat_completion.serving:OpenAIServingChat"
    f" | {_OPENAI}.serving_chat:OpenAIServingChat"
)
# FastAPI calls this for every JSON endpoint, before pydantic validates the body.
BEFORE_VALIDATION = (
    "vllm.entrypoints.serve.utils.api_utils:validate_json_request"
    f" | {_OPENAI}.utils:validate_json_request"
)
GRAMMARS = "vllm.v1.structured_output:StructuredOutputManager"
INPUT_PROCESSOR = "vllm.v1.engine.input_processor:InputProcessor"

OWN_V4_TOKENIZER = "vllm.tokenizers.deepseek_v4"
_V4_MODEL = f"{OWN_V4_TOKENIZER} | vllm_ascend.models.deepseek_v4"


def frontend_patch(
    name: str,
    *,
    symptom: str,
    upstream: str,
    delete_when: str = "vllm has the fix",
    needed_with: str = _V4_MODEL,
    not_needed_with: str | None = None,
    builds_on: tuple[str, ...] = (),
) -> Patch:
    return Patch(
        name,
        symptom=symptom,
        releases={"vllm": ">=0.13.0,<0.37"},
        upstream=upstream,
        delete_when=delete_when,
        affects=speaks_v4,
        needed_with=needed_with,
        not_needed_with=not_needed_with,
        builds_on=builds_on,
    )
