"""Turns JSON objects into columns of text. No value is converted, so a number keeps every digit as it was written."""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import chain
from operator import itemgetter
from typing import Any, NamedTuple

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from msgspec import Raw

NULL = Raw(b"null")
UNREADABLE = (msgspec.DecodeError, RecursionError, UnicodeError)
_OBJECT = msgspec.json.Decoder(dict[str, Raw])
_ENCODER = msgspec.json.Encoder()
_LINE_FEED, _QUOTE, _BACKSLASH, _N_OF_NULL, _COLON = b'\n"\\n:'
_MOST_OTHER_KEYS = 200


class Decoded(NamedTuple):
    objects: list[Any]
    positions: Any
    """The position of each object among the texts, in a NumPy array."""
    unreadable: list[int]
    """The positions of the texts that are neither an object nor blank."""


def decoded(texts: Sequence[bytes], decode: Callable[[bytes], Any] = _OBJECT.decode) -> Decoded:
    objects: list[Any] = []
    failed: list[int] = []
    remaining = iter(texts)
    while len(objects) + len(failed) < len(texts):
        try:
            # This keeps what it has decoded if it fails, and leaves `remaining` just after the text at fault.
            objects.extend(map(decode, remaining))
        except UNREADABLE:
            failed.append(len(objects) + len(failed))
    return Decoded(objects, np.delete(np.arange(len(texts)), failed), [n for n in failed if texts[n].strip()])


def keys_in(texts: Sequence[bytes]) -> dict[str, None]:
    """Returns the keys that any of these objects has, in the order in which they first occur."""
    return dict.fromkeys(chain.from_iterable(decoded(texts).objects))


class RowDecoder:
    """Decodes objects into Structs that start with the values of some keys, and finds those that repeat a key.

    A decoder keeps a key's last value in silence. So the Structs also get the other keys, and must account for all the
    text. Only a batch in which they do not is examined further.
    """

    def __init__(self, keys: Sequence[str], *, finds_repeats: bool) -> None:
        self._finds_repeats = finds_repeats
        self._keys, self._most_keys = list(keys), len(keys) + _MOST_OTHER_KEYS
        self._decode = _decoder_of(keys)

    def decode(self, texts: Sequence[bytes]) -> tuple[Decoded, list[int]]:
        """Also returns the positions of the objects that have two values for one key."""
        rows = decoded(texts, self._decode)
        if not self._finds_repeats or _has_every_key(rows.objects, texts):
            return rows, []
        objects, positions, _ = decoded(texts)
        keys = list(dict.fromkeys(chain(self._keys, *objects)))[: self._most_keys]
        if keys != self._keys:
            self._keys, self._decode = keys, _decoder_of(keys)
        if _has_every_key(objects, [texts[n] for n in positions]):
            return rows, []
        pairs = zip(positions.tolist(), objects, strict=True)
        suspects = (n for n, each in pairs if _ENCODER.encode(each).count(_COLON) < texts[n].count(_COLON))
        return rows, [n for n in suspects if _has_two_values(texts[n])]


def _has_every_key(objects: Sequence[Any], texts: Sequence[bytes]) -> bool:
    """Whether the objects lost nothing of their texts. Spaces change the length, but each key has one colon."""
    encoded, missing_line_ends = _ENCODER.encode_lines(objects), 0 if texts and texts[0].endswith(b"\n") else len(texts)
    return len(encoded) == sum(map(len, texts)) + missing_line_ends or _colons(encoded) == _colons(b"".join(texts))


def _colons(text: bytes) -> int:
    return int(np.count_nonzero(np.frombuffer(text, np.uint8) == _COLON))


def _has_two_values(text: bytes) -> bool:
    """An export of a join may repeat a key with the same value, which leaves no doubt."""
    try:
        pairs = json.loads(text, object_pairs_hook=list, parse_int=str, parse_float=str)
    except RecursionError:
        return True
    last = dict(pairs)
    return any(value != last[key] for key, value in pairs)


def _decoder_of(keys: Sequence[str]) -> Callable[[bytes], Any]:
    """Returns a function that checks a whole object, and gives a Struct with the JSON text of these keys' values."""
    fields: list[Any] = [(f"f{n}", Raw, NULL) for n in range(len(keys))]
    names = {f"f{n}": key for n, key in enumerate(keys)}
    with suppress(ValueError):
        return msgspec.json.Decoder(msgspec.defstruct("Row", fields, rename=names, gc=False, omit_defaults=True)).decode
    # A Struct's field cannot be named after a key that has a quote, a backslash or a line break.
    row = msgspec.defstruct("Row", fields, gc=False, omit_defaults=True)

    def decode(text: bytes) -> Any:
        values = _OBJECT.decode(text)
        return row(*(values.get(key, NULL) for key in keys))

    return decode


def as_arrow(integers: Any, is_null: Any = None) -> pa.Array:
    """Converts a NumPy array by its buffer, because the command line imports Arrow without its support for NumPy."""
    validity = None if is_null is None else pa.py_buffer(np.packbits(~is_null, bitorder="little"))
    return pa.Array.from_buffers(pa.int64(), len(integers), [validity, pa.py_buffer(integers.astype(np.int64))])


def columns_of(rows: Sequence[Any], width: int) -> Iterator[pa.Array]:
    """Yields a column for the Structs' first fields. A string loses its quotes, and other values stay JSON text."""
    values = map(itemgetter(slice(width)), map(msgspec.structs.astuple, rows))
    text = _ENCODER.encode_lines(chain.from_iterable(values))
    content = np.frombuffer(text, np.uint8)
    ends = np.flatnonzero(content == _LINE_FEED)
    starts = np.concatenate([[0], ends + 1])[:-1]
    is_string, is_null = (first := content[starts]) == _QUOTE, first == _N_OF_NULL
    is_escaped = np.zeros(len(ends), bool)
    if _BACKSLASH in text:
        is_escaped[np.searchsorted(ends, np.flatnonzero(content == _BACKSLASH))] = True
    # In this array, each value is followed by the signs between it and the next value.
    offsets = np.empty(2 * len(ends), np.int32)
    offsets[::2], offsets[1::2] = starts + is_string, ends - is_string
    pieces = pa.Array.from_buffers(
        pa.string(), max(offsets.size - 1, 0), [None, pa.py_buffer(offsets) if rows else None, pa.py_buffer(text)]
    )
    for field, is_empty in enumerate(is_null.reshape(-1, width).all(axis=0) if width else ()):
        if is_empty:
            yield pa.nulls(len(rows), pa.string())
            continue
        cells = pieces.take(as_arrow(np.arange(2 * field, offsets.size, 2 * width), is_null[field::width]))
        if (escaped := is_escaped[field::width] & is_string[field::width]).any():
            mask = as_arrow(escaped).cast(pa.bool_())
            plain = [json.loads(f'"{cell}"').replace("\0", "") for cell in cells.filter(mask).to_pylist()]
            cells = pc.replace_with_mask(cells, mask, pa.array(plain, pa.string()))
        yield cells
