"""Finds the messages in an event that a hand-written server or a gateway has spoilt."""

import ast
import json
import re

from bridge.wire import message as jsonrpc
from bridge.wire import rawjson, sse
from bridge.wire.message import Message

# Larger events are not searched, since every attempt reads them again.
MAX_BYTES = 1 << 20
_MAX_PYTHON_BYTES = 1 << 15

_NESTED = (b"data:", b"event:", b"id:")
_PYTHON_ANSWER = re.compile(rb"\{.{0,200}'(?:result|error)':", re.DOTALL)


def salvage(data: bytes | bytearray) -> tuple[str, list[Message]]:
    """A phrase for what was wrong, and the messages. There are none if the event is beyond help."""
    if len(data) > MAX_BYTES:
        return "", []
    data = bytes(data).strip().removeprefix(b"\xef\xbb\xbf")
    try:
        if data.startswith(_NESTED):
            wrong, parts = "an event is wrapped in another", [bytes(part) for part in sse.data_in(data)]
        elif data.startswith(b'"{'):
            wrong, parts = "a message is encoded twice", [rawjson.text(data).encode()]
        elif data.startswith(b"{'") and len(data) <= _MAX_PYTHON_BYTES:
            wrong, parts = "a message is written as Python", [json.dumps(ast.literal_eval(data.decode())).encode()]
        else:
            wrong, parts = "an event holds more than its message", data.split(b"\n", rawjson.MAX_ITEMS)
        return wrong, [each for part in parts for each in jsonrpc.decode(part) if "jsonrpc" in each.fields]
    except (*rawjson.MALFORMED, SyntaxError, TypeError, MemoryError):
        return "", []


def is_whole_message(data: bytes | bytearray) -> bool:
    """For an event whose last line has ended, though no empty line has followed."""
    try:
        return len(data) <= MAX_BYTES and "jsonrpc" in rawjson.members(bytes(data))
    except rawjson.MALFORMED:
        return False


def looks_like_answer(data: bytes | bytearray) -> bool:
    """In a form that is no JSON at all."""
    return _PYTHON_ANSWER.match(data) is not None
