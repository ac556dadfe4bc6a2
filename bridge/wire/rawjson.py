"""JSON taken apart one level at a time, so that every value keeps the bytes that it came with."""

import codecs
import json
import re
from functools import cache
from typing import Any

import msgspec
from msgspec import Raw

Buffer = bytes | bytearray | Raw
Members = dict[str, Raw]

# What decoding raises: deep nesting is a RecursionError, and a bad key a UnicodeDecodeError.
MALFORMED = (ValueError, msgspec.DecodeError, RecursionError)
WRONG_SHAPE = msgspec.ValidationError
MAX_ITEMS = 1000

encode = msgspec.json.Encoder().encode
_decode = msgspec.json.Decoder().decode
_decode_text = msgspec.json.Decoder(str).decode
_decode_members = msgspec.json.Decoder(Members).decode

_SURROGATE = re.compile(rb"\\u[dD][89a-fA-F]")
_NOT_FINITE = re.compile(rb"NaN|-?Infinity")
_KEY = re.compile(rb'[\s{,]*("(?:[^"\\]|\\.)*+")\s*:\s*')


def members(data: Buffer) -> Members:
    """The members of an object. Raises one of MALFORMED for anything else."""
    try:
        return _decode_members(data)
    except WRONG_SHAPE:
        raise
    except msgspec.DecodeError:
        masked = _masked(data)
    found, position = {}, 0
    for name, raw in _decode_members(masked).items():
        key = _KEY.match(masked, position)
        if not key or _decode(key[1]) != name or not masked.startswith(raw, key.end()):
            raise ValueError("an object has the same key twice")
        position = key.end() + len(raw)
        found[_decode(memoryview(data)[key.start(1) : key.end(1)])] = Raw(memoryview(data)[key.end() : position])
    return found


def members_or_none(raw: Raw | None) -> Members:
    """The members of a value that should be an object; none if it is absent or something else."""
    try:
        return members(raw) if raw else {}
    except MALFORMED:
        return {}


def items(data: Buffer) -> list[Raw]:
    """The items of an array of at most MAX_ITEMS."""
    masked = _masked(data)
    found, position = [], masked.find(b"[") + 1
    for raw in filter(None, msgspec.structs.astuple(_items_decoder().decode(masked))):
        start = masked.index(raw, position)
        position = start + len(raw)
        found.append(Raw(memoryview(data)[start:position]))
    if len(found) > MAX_ITEMS:
        raise WRONG_SHAPE(f"an array has more than {MAX_ITEMS} items")
    return found


@cache
def _items_decoder() -> msgspec.json.Decoder[Any]:
    # Unlike a list, a struct skips surplus items without allocating for them.
    fields = [(f"item{index}", Raw, Raw()) for index in range(MAX_ITEMS + 1)]
    return msgspec.json.Decoder(msgspec.defstruct("Items", fields, array_like=True))


def _masked(data: Buffer) -> bytes:
    """A copy of the same length without lone surrogates and NaN, which real peers send and msgspec refuses."""
    masked = _SURROGATE.sub(rb"\\u00", bytes(data))
    return _NOT_FINITE.sub(lambda match: b"[".ljust(len(match[0]) - 1) + b"]", masked)


def value(raw: Buffer | None) -> Any:
    """A value that the bridge itself needs to read; None if it is absent or unreadable."""
    if not raw:
        return None
    try:
        return _decode(raw)
    except MALFORMED:
        try:
            return json.loads(bytes(raw))
        except MALFORMED:
            return None


def text(raw: Buffer | None) -> str:
    """A string, or "" for anything else. A lone surrogate becomes "?", so that it can be written anywhere."""
    try:
        return _decode_text(raw) if raw else ""
    except MALFORMED:
        found = value(raw) if raw and memoryview(raw)[0] == ord('"') else None
        return (found or "").encode(errors="replace").decode()


def is_object(raw: Raw | None) -> bool:
    return raw is not None and memoryview(raw)[0] == ord("{")


def is_utf8(data: bytes | bytearray) -> bool:
    if data.isascii():
        return True
    decoder = codecs.getincrementaldecoder("utf-8")()
    try:
        # In slices, because one emoji makes the decoded text four times the size.
        for start in range(0, len(data), 1 << 18):
            decoder.decode(data[start : start + (1 << 18)])
        decoder.decode(b"", final=True)
    except UnicodeDecodeError:
        return False
    return True
