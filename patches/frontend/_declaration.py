"""The declaration that front-end patches share, and the vllm symbols that several of them edit."""

from dsv4_patch.overlay import Patch
from dsv4_patch.overlay.evidence import Evidence, NeverMentions, has, lacks
from dsv4_patch.patches._evidence import NO_V4_MODEL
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
RENDERER_REGISTRY = "vllm.renderers.registry"
RENDERER_TABLE = f"{RENDERER_REGISTRY}:RENDERER_REGISTRY.renderers"

NO_V4 = Evidence(
    "neither this vllm nor this vllm-ascend has a V4 model",
    NeverMentions("vllm.model_executor.models.registry", "DeepseekV4"),
    *NO_V4_MODEL.conditions,
)
NO_RENDERERS = Evidence(
    "this vllm has no renderers, and its API server applies the chat template",
    lacks(RENDERER_REGISTRY),
    has(f"{_OPENAI}.serving_engine:OpenAIServing._preprocess_chat", "apply_hf_chat_template(...)"),
)


def frontend_patch(
    name: str,
    *,
    symptom: str,
    upstream: str,
    delete_when: str = "vllm has the fix",
    not_needed_if: tuple[Evidence, ...] = (),
    builds_on: tuple[str, ...] = (),
) -> Patch:
    return Patch(
        name,
        symptom=symptom,
        releases={"vllm": ">=0.13.0,<0.37"},
        upstream=upstream,
        delete_when=delete_when,
        affects=speaks_v4,
        not_needed_if=not_needed_if,
        unsupported_if=(NO_V4,),
        builds_on=builds_on,
    )
