"""Turns JSON objects into columns of text. No value is converted, so a number keeps every digit as it was written."""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import chain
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
_LINE_FEED, _QUOTE, _BACKSLASH, _N_OF_NULL = b'\n"\\n'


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


def decoder_of(keys: Sequence[str]) -> Callable[[bytes], Any]:
    """Returns a function that checks a whole object, and gives a Struct with the JSON text of these keys' values."""
    fields: list[Any] = [(f"f{n}", Raw, NULL) for n in range(len(keys))]
    names = {f"f{n}": key for n, key in enumerate(keys)}
    with suppress(ValueError):
        return msgspec.json.Decoder(msgspec.defstruct("Row", fields, rename=names, gc=False)).decode
    # A Struct's field cannot be named after a key that has a quote, a backslash or a line break.
    row = msgspec.defstruct("Row", fields, gc=False)

    def decode(text: bytes) -> Any:
        values = _OBJECT.decode(text)
        return row(*(values.get(key, NULL) for key in keys))

    return decode


def as_arrow(integers: Any, is_null: Any = None) -> pa.Array:
    """Converts a NumPy array by its buffer, because the command line imports Arrow without its support for NumPy."""
    validity = None if is_null is None else pa.py_buffer(np.packbits(~is_null, bitorder="little"))
    return pa.Array.from_buffers(pa.int64(), len(integers), [validity, pa.py_buffer(integers.astype(np.int64))])


def columns_of(rows: Sequence[Any], width: int) -> Iterator[pa.Array]:
    """Yields a column for each of the Structs' fields. A string loses its quotes, and other values stay JSON text."""
    text = _ENCODER.encode_lines(chain.from_iterable(map(msgspec.structs.astuple, rows)))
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
