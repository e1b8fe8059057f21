"""The text that each revision of V4 puts in a prompt for a reasoning effort."""

from dsv4_patch.chat.conversation import Effort
from dsv4_patch.chat.protocol import EFFORT_ABSOLUTE, EFFORT_BEYOND
from dsv4_patch.checkpoint.revision import Revision


def effort_text(revision: Revision, effort: Effort) -> str:
    if revision is Revision.V41:
        raise ValueError("DeepSeek-V4.1 has another prompt format, which is not encoded here")
    if revision is Revision.PREVIEW:
        return EFFORT_ABSOLUTE if effort == "max" else ""
    return {"low": "", "high": EFFORT_ABSOLUTE, "max": EFFORT_BEYOND}[effort]
