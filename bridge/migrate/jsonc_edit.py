"""Edits JSON with comments without moving another byte."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from bridge.migrate.jsonc import COMMENT, GAP, STRING, WORD, parse
from bridge.migrate.trees import Hunk, Place

_BRACKET = re.compile(rf"(?:[^\"'/{{}}\[\]]+|{STRING}|{COMMENT}){{1,500}}|([{{\[])|([}}\]])")
_TOKEN = re.compile(rf"{GAP}({STRING}|{WORD}|[{{}}\[\]:,])")


class _Member(NamedTuple):
    """Offsets of a member of an object or array. In an array, the key is empty."""

    start: int
    key_end: int
    value: int
    end: int
    comma: int | None


class _Outline:
    """Finds members in a text that `parse` has accepted."""

    def __init__(self, text: str) -> None:
        self.text = text
        self._ends: dict[int, int] = {}
        self._known: dict[int, dict[Any, _Member]] = {}
        opened = []
        for match in _BRACKET.finditer(text):
            if match.lastindex == 1:
                opened.append(match.start())
            elif match.lastindex == 2:
                self._ends[opened.pop()] = match.end()

    def span(self, place: Place) -> tuple[int, int]:
        start, end = self._token(0)
        for key in place:
            _, _, start, end, _ = self.members(start)[key]
        return start, end

    def members(self, opening: int = 0) -> dict[Any, _Member]:
        """By key or index. Of two with one key the last counts, as it does for the clients."""
        if opening not in self._known:
            self._known[opening] = dict(self._walk(opening))
        return self._known[opening]

    def _walk(self, opening: int) -> Iterator[tuple[Any, _Member]]:
        text = self.text
        index = 0
        start, end = self._token(opening + 1)
        while text[start] not in "}]":
            key: Any = index
            key_end = start
            value = start
            if text[opening] == "{":
                key = next(iter(parse(f"{{{text[start:end]}:0}}")))
                key_end = end
                value, end = self._token(self._token(end)[1])
            after, _ = self._token(end)
            comma = after if text[after] == "," else None
            yield key, _Member(start, key_end, value, end, comma)
            start, end = self._token(after if comma is None else comma + 1)
            index += 1

    def _token(self, offset: int) -> tuple[int, int]:
        """The start and end of the next token. An object or array counts as one."""
        match = _TOKEN.match(self.text, offset)
        assert match
        return match.start(1), self._ends.get(match.start(1), match.end())


def edit(text: str, changes: Mapping[Place, Any]) -> tuple[str, list[Hunk]]:
    """Gives each place its new value. The hunks are in the order of the text."""
    outline = _Outline(text)
    pieces: list[str] = []
    hunks = []
    done = 0
    for (start, end), place in sorted((outline.span(place), place) for place in changes):
        hunks.append((text[start:end], _patched(text[start:end], changes[place])))
        pieces += text[done:start], hunks[-1][1]
        done = end
    return "".join([*pieces, text[done:]]), hunks


def _patched(text: str, wanted: Any) -> str:
    """`text` is one value. A new key takes the place of one that goes, or else comes last."""
    had = parse(text)
    if had == wanted:
        return text
    if not (had and isinstance(had, dict | list) and type(had) is type(wanted)):
        return _dumped(wanted)
    old, new = (each if isinstance(each, dict) else dict(enumerate(each)) for each in (had, wanted))
    going = [key for key in old if key not in new]
    for key, content in new.items():
        members = _Outline(text).members()
        label = f"{_dumped(key)}: " if isinstance(key, str) else ""
        if key in old:
            member = members[key]
            text = text[: member.value] + _patched(text[member.value : member.end], content) + text[member.end :]
        elif going:
            member = members[going.pop(0)]
            text = text[: member.start] + label + _dumped(content) + text[member.end :]
        else:
            text = _appended(text, max(members.values()), label + _dumped(content))
    for key in reversed(going):
        text = _without(text, _Outline(text).members(), key)
    return text


def _dumped(content: Any) -> str:
    return json.dumps(content, ensure_ascii=False)


def _lead(text: str, member: _Member) -> str:
    """The line break and indentation before a member, or else the spaces."""
    before = text[: member.start]
    bare = before.rstrip(" \t")
    return before[len(bare.removesuffix("\n").removesuffix("\r")) :]


def _appended(text: str, last: _Member, member: str) -> str:
    lead = _lead(text, last) or " "
    if last.comma is None:
        text = f"{text[: last.end]},{text[last.end :]}"
        after = last.end + 1
    else:
        member += ","
        after = last.comma + 1
    if "\n" in lead and (remark := re.match(rf"[ \t]*(?:{COMMENT})", text[after:])):
        after += remark.end()  # it stays on the line that it is about
    return text[:after] + lead + member + text[after:]


def _without(text: str, members: dict[Any, _Member], key: Any) -> str:
    member = members[key]
    head = text[: member.start]
    tail = text[member.end :]
    if member.comma is not None:
        tail = text[member.end : member.comma] + text[member.comma + 1 :]
    lead = _lead(text, member)
    if "\n" not in lead or tail.lstrip(" \t")[0] in "\r\n":
        head = head.removesuffix(lead)
    commas = [other.comma for other in members.values() if other.comma and other.comma < member.start]
    if member.comma is None and commas:
        head = head[: max(commas)] + head[max(commas) + 1 :]
    return head + tail
