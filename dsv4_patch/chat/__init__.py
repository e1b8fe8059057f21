"""DeepSeek-V4's chat format: encodes requests as prompts, and parses the model's replies."""

from dsv4_patch.chat.conversation import Conversation, RequestError
from dsv4_patch.chat.encoder import encode
from dsv4_patch.chat.parser import ReplyParser
from dsv4_patch.chat.prompt import Prompt, PromptTokenizer
from dsv4_patch.chat.reply import Reply, ReplyContext
from dsv4_patch.chat.request import read_request
from dsv4_patch.chat.spelling import Spelling
from dsv4_patch.checkpoint.revision import Revision, detect_revision

__all__ = [
    "Conversation",
    "Prompt",
    "PromptTokenizer",
    "Reply",
    "ReplyContext",
    "ReplyParser",
    "RequestError",
    "Revision",
    "Spelling",
    "detect_revision",
    "encode",
    "read_request",
]
