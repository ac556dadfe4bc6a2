"""Reads JSON with comments, and the rest of JSON5, in linear time.

It is turned into JSON for the standard library. Of the libraries for JSON5, one takes tens of seconds for a megabyte,
and the quick one refuses lone surrogates and long integers, which clients' files hold.
"""

import json
import re
from functools import lru_cache
from typing import Any

_BREAK = r"\r\n\u2028\u2029"
COMMENT = rf"//[^{_BREAK}]*(?![^{_BREAK}])|/\*[^*]*\*+(?:[^/*][^*]*\*+)*/"
GAP = rf"(?:[\s\ufeff]|{COMMENT})*"
STRING = r""""[^"\\]*(?:\\[\s\S][^"\\]*)*"|'[^'\\]*(?:\\[\s\S][^'\\]*)*'"""
WORD = r"""[^\s\ufeff"'/{}\[\]:,]+"""
_PLAIN = (
    r'"[^"\\\x00-\x1f]*(?:\\["\\/bfnrtu][^"\\\x00-\x1f]*)*"'
    rf"|[ \t\r\n:}}\]]+|[{{\[](?:{GAP},)?|,(?!{GAP}[}}\]])"
    rf"|(?:true|false|null|-?[0-9]+(?:\.[0-9]+)?(?:[eE][-+]?[0-9]+)?)(?!{WORD}|{GAP}:)"
)
# Runs are bounded because the engine keeps a record of each repeat.
_PIECE = re.compile(
    rf"(?P<plain>(?:{_PLAIN}){{1,500}})|(?P<blank>{COMMENT}|[\s\ufeff,])"
    rf"|(?P<key>{WORD}(?={GAP}:))|(?P<scalar>{STRING}|{WORD})|(?P<unclosed>[\s\S]+)"
)
_ESCAPE = re.compile(rf"\\(?:u([0-9a-fA-F]{{4}})|x([0-9a-fA-F]{{2}})|(\r\n|[{_BREAK}])|(0(?![0-9])|[^0-9ux]))|[\\\r\n]")
_ESCAPED = dict(zip("bfnrtv0", "\b\f\n\r\t\v\0", strict=True))
_NUMBER = re.compile(r"[-+]?(?:(0[xX][0-9a-fA-F]+|0|[1-9][0-9]*)|(?!0[0-9])[0-9.]+(?:[eE][-+]?[0-9]+)?|Infinity|NaN)")


def parse(text: str) -> Any:
    """Raises ValueError, whose text names a line and repeats no value."""
    try:
        try:
            return json.loads(text)
        except json.JSONDecodeError:
            return json.loads(_PIECE.sub(_as_json, text))
    except json.JSONDecodeError as error:
        raise ValueError(f"line {error.lineno}: {error.msg.removesuffix(' at').removesuffix(' starting')}") from None
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def is_empty(text: str) -> bool:
    return re.fullmatch(GAP, text) is not None


def _as_json(piece: re.Match[str]) -> str:
    """The JSON for one piece of JSON5, with as many line breaks, so that an error names the right line."""
    text = piece[0]
    kind = piece.lastgroup
    if kind in ("plain", "unclosed"):
        return text
    try:
        return (" " if kind == "blank" else _token_as_json(text, kind == "key")) + "\n" * text.count("\n")
    except ValueError:
        raise json.JSONDecodeError("Unexpected text", piece.string, piece.start()) from None


@lru_cache(4096)
def _token_as_json(token: str, is_key: bool) -> str:
    """Raises ValueError."""
    if token[0] in "\"'":
        return json.dumps(_ESCAPE.sub(_unescaped, token[1:-1]))
    if is_key and (name := _ESCAPE.sub(_unescaped, token)).replace("$", "_").isidentifier():
        return json.dumps(name)
    if not is_key and (number := _NUMBER.fullmatch(token)):
        return json.dumps(int(token, 0) if number[1] else float(token))
    raise ValueError(token)


def _unescaped(escape: re.Match[str]) -> str:
    if escape.lastindex is None:  # a bad escape, or a line's end inside a string
        raise ValueError(escape[0])
    if code := escape[1] or escape[2]:
        return chr(int(code, 16))
    return "" if escape[3] else _ESCAPED.get(escape[4], escape[4])
