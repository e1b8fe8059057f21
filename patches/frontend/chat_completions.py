"""One path for chat completions, whatever the tool choice.

vllm forces a call with a JSON grammar, which V4 was not trained on and which async scheduling
refuses beside drafts. Here the prompt opens the call instead. Stock then runs with its parsers
out of the way, and ours reads the raw text, knowing whether the model or a limit ended it.
"""

from dsv4_patch.patches.frontend._declaration import (
    CHAT_REQUEST,
    CREATE_CHAT,
    SERVING,
    SERVING_CHAT,
    frontend_patch,
)
from dsv4_patch.patches.frontend._prompts import keep_sent_messages, preprocess_chat
from dsv4_patch.patches.frontend._replies import streamed_reply, whole_reply

patch = frontend_patch(
    "chat-completions",
    symptom="chat has no V4 prompt, a forced call is an HTTP 400, and cut-off calls look runnable.",
    upstream="https://github.com/vllm-project/vllm/issues/58228",
)

patch.assumes(
    CREATE_CHAT,
    f"{SERVING}._normalize_prompt_tokens_to_input",
    f"{SERVING}._parse_tool_calls_from_content",
)
patch.replaces(CHAT_REQUEST, pinned=False)(keep_sent_messages)
patch.wraps(f"{SERVING}._preprocess_chat")(preprocess_chat)
patch.wraps(f"{SERVING_CHAT}.chat_completion_stream_generator")(streamed_reply)
patch.wraps(f"{SERVING_CHAT}.chat_completion_full_generator")(whole_reply)
