"""Carries reasoning in the opaque fields that clients send back: encoded, and not encrypted.

The value holds the whole text, so any server can read it, with no key and no state. Clients store
these values, so a change of the format needs a new version, and the old one must stay readable.

Version 1 is `dsv4-v1.` and the URL-safe Base64 of the UTF-8 text and its big-endian CRC-32.
Nothing is compressed, so the text is always shorter than the value.
"""

import zlib
from base64 import urlsafe_b64decode, urlsafe_b64encode

_PREFIX = "dsv4-v1."
_CHECKSUM_BYTES = 4


def encode_reasoning(text: str) -> str:
    data = text.encode()
    return _PREFIX + urlsafe_b64encode(data + _checksum(data)).decode()


def decode_reasoning(value: str) -> str:
    """Returns the text, or "" for a value that is damaged or comes from another provider."""
    if not value.startswith(_PREFIX):
        return ""
    try:
        payload = urlsafe_b64decode(value[len(_PREFIX) :])
        data, checksum = payload[:-_CHECKSUM_BYTES], payload[-_CHECKSUM_BYTES:]
        return data.decode() if checksum == _checksum(data) else ""
    except ValueError:
        return ""


def _checksum(data: bytes) -> bytes:
    return zlib.crc32(data).to_bytes(_CHECKSUM_BYTES, "big")
