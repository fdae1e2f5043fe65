"""Finds the JSON texts in which an object, at any depth, has two values for one key.

A decoder keeps a key's last value in silence. But each key has a colon, so a text that is decoded and encoded again
then has fewer colons. Only such a text is examined key by key, which is many times slower.
"""

import json
import re
from collections.abc import Sequence

import msgspec
import numpy as np

_DECODER, _ENCODER = msgspec.json.Decoder(), msgspec.json.Encoder()
_ESCAPED_COLON = re.compile(rb"\\u003[aA]")
_HEX_AS_ONES = bytes.maketrans(b"0123456789abcdef", b"1" * 16)
_BACKSLASH = ord("\\")
_TEXTS_AT_ONCE = 256


def with_two_values(texts: Sequence[bytes]) -> list[int]:
    """Returns the positions of such texts. Each text must be valid JSON."""
    if not _may_lose_a_key(_shapes(texts)):
        return []
    return [
        position
        for start in range(0, len(texts), _TEXTS_AT_ONCE)
        if _may_lose_a_key(some := texts[start : start + _TEXTS_AT_ONCE])
        for position, text in enumerate(some, start)
        if _may_lose_a_key([text]) and _has_two_values(text)
    ]


def _shapes(texts: Sequence[bytes]) -> list[bytes]:
    """Blurs ids, dates and numbers, after which most rows are alike. Keys that were equal stay equal."""
    # With an escape, one key can be spelt in two ways.
    shapes = {text if _BACKSLASH in text and b"\\u" in text else text.translate(_HEX_AS_ONES) for text in texts}
    return [shape.replace(b"tru1", b"true").replace(b"11ls1", b"false") for shape in shapes]


def _may_lose_a_key(texts: Sequence[bytes]) -> bool:
    try:
        encoded = _ENCODER.encode_lines(map(_DECODER.decode, texts))
    except (msgspec.DecodeError, RecursionError, UnicodeError):
        # Such as a number that is too large for a float.
        return True
    written = b"".join(texts)
    escaped = len(_ESCAPED_COLON.findall(written)) if b"\\" in written else 0
    return _colons(encoded) < _colons(written) + escaped


def _colons(text: bytes) -> int:
    return int(np.count_nonzero(np.frombuffer(text, np.uint8) == ord(":")))


def _has_two_values(text: bytes) -> bool:
    """An export of a join may repeat a key with the same value, which leaves no doubt."""

    def one_value_each(pairs: list[tuple[str, object]]) -> dict[str, object]:
        last = dict(pairs)
        if len(last) < len(pairs) and any(value != last[key] for key, value in pairs):
            raise LookupError
        return last

    try:
        json.loads(text, object_pairs_hook=one_value_each, parse_int=str, parse_float=str)
    except (LookupError, RecursionError):
        return True
    return False
