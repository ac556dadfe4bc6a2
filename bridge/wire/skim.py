"""Finds out whose a message is when it is too large to keep, or too broken to decode."""

import re

_MEMBER = re.compile(rb'"(id|method|result|error)"\s{0,64}:(?:\s{0,64}("[^"]{0,128}"|[-+.\deE]{1,64}))?')
_LOOKAHEAD = 512  # longer than any match of _MEMBER
_STEP = 1 << 18
_HIDDEN = ((b"\\\\", b"\0\0"), (b'\\"', b"\0\1"))


class Skimmer:
    """Reads JSON in pieces, in constant memory, and notes the top-level id and kind."""

    def __init__(self) -> None:
        self.id = b""
        self.is_request: bool | None = None
        self._depth = 0
        self._in_string = False
        self._rest = b""

    @property
    def done(self) -> bool:
        return bool(self.id) and self.is_request is not None

    def feed(self, data: bytes | bytearray) -> None:
        for start in range(0, len(data), _STEP):
            if self.done:
                return
            self._scan(self._rest + data[start : start + _STEP], keep=_LOOKAHEAD)

    def finish(self) -> None:
        self._scan(self._rest, keep=0)

    def _scan(self, text: bytes, keep: int) -> None:
        # With escapes hidden, every quote that is left starts or ends a string.
        for escape, stand_in in _HIDDEN:
            text = text.replace(escape, stand_in)
        end = max(len(text) - keep, 0)
        position = 0
        for match in _MEMBER.finditer(text):
            if match.start() >= end:
                break
            self._advance(text[position : match.start()])
            position = match.start()
            if self._depth == 1 and not self._in_string:
                self._note(match[1], match[2] or b"")
        self._advance(text[position:end])
        self._rest = text[end:]

    def _note(self, key: bytes, value: bytes) -> None:
        if key != b"id":
            self.is_request = key == b"method"
            return
        for escape, stand_in in _HIDDEN:
            value = value.replace(stand_in, escape)
        self.id = value

    def _advance(self, text: bytes) -> None:
        parts = text.split(b'"')
        outside = b"".join(parts[self._in_string :: 2])
        self._depth += outside.count(b"{") - outside.count(b"}")
        self._in_string ^= len(parts) % 2 == 0
