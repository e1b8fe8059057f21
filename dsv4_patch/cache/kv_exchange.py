"""How engines that exchange KV tell whether their caches hold the same values.

An engine's *tag* names its patches that change those values. A stock engine has no tag.
"""

from array import array
from collections.abc import Sequence
from hashlib import blake2b
from typing import Any

from dsv4_patch.overlay.overlay import Overlay

Params = dict[str, Any]

TAG_KEY = "dsv4_patch_kv"
PROMPT_KEY = "dsv4_patch_prompt"
# Every connector loads a prefill node's KV only if the request's kv_transfer_params have this.
_LOADS = "do_remote_prefill"


def tag_of(overlay: Overlay, config: object) -> str:
    """The tag of the engine with this VllmConfig. The overlay's version is no part of it."""
    changing = (each for each in overlay.patches if each.changes_kv and each.affects(config))
    return ",".join(sorted(each.name for each in changing if overlay.fits(each)))


def prompt_digest(token_ids: Sequence[int]) -> str:
    """Each node writes the prompt itself, and other settings or versions may write another."""
    return blake2b(array("q", token_ids), digest_size=16).hexdigest()


def seal(handoff: Params, tag: str, digest: str) -> Params:
    """Returns a prefill node's kv_transfer_params in a form that makes a stock engine load no KV.

    The other fields stay, so that any patched decode node can release the blocks.
    """
    if not handoff.get(_LOADS):
        return handoff
    return handoff | {PROMPT_KEY: digest} | ({_LOADS: False, TAG_KEY: tag} if tag else {})


def unseal(params: Params) -> None:
    """Undoes `seal`, on a patched decode node."""
    if TAG_KEY in params:
        params[_LOADS] = True


def foreign_tag(params: Params | None, tag: str) -> str | None:
    """The tag of the KV that these unsealed params would load, or None if that is `tag`."""
    if not params or not params.get(_LOADS):
        return None
    theirs = str(params.get(TAG_KEY, ""))
    return None if theirs == tag else theirs


def is_for_another_prompt(params: Params | None, digest: str) -> bool:
    """Whether these unsealed params would load KV that is not known to be this prompt's."""
    return bool(params and params.get(_LOADS) and params.get(PROMPT_KEY) != digest)


def salted(cache_salt: str | None, tag: str) -> str:
    """A cache salt that only engines with this tag use, so that no other shares their pool keys."""
    return f"{TAG_KEY}={tag};{cache_salt or ''}"
