"""What the front-end patches' declarations have in common."""

from dsv4_patch.overlay import Patch
from dsv4_patch.patches._servers import speaks_v4

PACKAGE = __name__.rpartition(".")[0]
CHAT_REQUEST = "vllm.entrypoints.openai.protocol:ChatCompletionRequest"
SERVING = "vllm.entrypoints.openai.serving_engine:OpenAIServing"
SERVING_CHAT = "vllm.entrypoints.openai.serving_chat:OpenAIServingChat"
CREATE_CHAT = f"{SERVING_CHAT}.create_chat_completion"


def frontend_patch(name: str, *, symptom: str, upstream: str) -> Patch:
    return Patch(
        name,
        symptom=symptom,
        releases={"vllm": "==0.13.0"},
        upstream=upstream,
        delete_when="vllm 0.13.0 is no longer supported",
        affects=speaks_v4,
        needed_with="vllm.tokenizers.registry",
        not_needed_with="vllm.tokenizers.deepseek_v4",
    )
