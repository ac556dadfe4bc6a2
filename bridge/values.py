"""What the value of each setting may be, by itself, and how such values are read."""

import ipaddress
import re
from typing import Any

from yarl import URL

from bridge.errors import UsageError

# Each belongs to one hop, or to the bridge itself.
NEVER_FORWARDED = re.compile(
    r"(?i)host|connection|upgrade|te|expect|transfer-encoding|content-.*|accept(-encoding)?|mcp-session-id|x-session-id|mcp-bridge-.*"
)
_CREDENTIAL = re.compile(r"(?i)(proxy-)?authorization|cookie|x-api-key|(mcp|x)-session-id|mcp-bridge-.*")
_UNITS = {
    "": 1,
    "b": 1,
    "kb": 10**3,
    "mb": 10**6,
    "gb": 10**9,
    "kib": 1 << 10,
    "mib": 1 << 20,
    "gib": 1 << 30,
}
_SCOPES = r" *[!#-\[\]-~][ !#-\[\]-~]*"  # one, or several with spaces between them
_KEY_IN_PATH = re.compile(r"(?<=[^/]/)[^/]{16,}")
_HEADER_NAME = r"[\w!#$%&'*+.^`|~-]+"


def check(name: str, content: Any) -> None:
    """Raises UsageError. Its text never repeats a value, which may be a secret."""
    if problem := _problem(name, content):
        raise UsageError(f"{name} {problem}")


def _problem(name: str, content: Any) -> str | None:
    if content is None or isinstance(content, bool):
        return None
    if name in ("port", "upstream_login_port"):
        return None if 0 <= content <= 65535 else "must be between 0 and 65535"
    if isinstance(content, int | float):
        least = 0 if name in ("drain_timeout", "shutdown_delay", "max_parallel") else 0.001
        return None if least <= content < 1e15 else "must be a positive number"
    if name == "host" and not _is_web_url(f"http://[{content}]" if ":" in content else f"http://{content}"):
        return "must be an address or a host name"
    if name == "store" and content != "memory" and not re.match(r"rediss?(\+sentinel|\+cluster)?://", content):
        return "must be a redis:// or rediss:// URL, which may have +sentinel or +cluster before ://, or `memory`"
    if name == "replica_name" and not re.fullmatch(r"[A-Za-z0-9_-]{1,63}", content):
        return "may hold only A-Z, a-z, 0-9, - and _, and 63 of them at most"
    if name.endswith(("url", "advertise")) and not _is_web_url(content):
        return "must be an http:// or https:// URL, such as http://localhost:8000/sse"
    if name == "jwt_issuer" and not (is_secure_url(content) and not re.search(r"[?#@]", content)):
        return "must be an https:// URL, or http:// on loopback, without a query or a login"
    if name in ("jwt_scope", "upstream_scope") and not all(re.fullmatch(_SCOPES, each) for each in content):
        return "must not be empty, and may hold only ASCII without quotes and backslashes"
    if name.endswith("_tool") and any("," in each for each in content):
        return "takes one pattern, such as 'delete_*', without commas. Repeat it for more"
    if name.endswith(("_tool", "_audience", "client_id", "client_secret")) and not all(
        each and each.isprintable() for each in ([content] if isinstance(content, str) else content)
    ):
        return "must not be empty, or hold a control character"
    if name == "claim_header" and not all(
        re.fullmatch(rf"\s*{_HEADER_NAME}\s*:\s*[!-~]+\s*", line, re.ASCII) for line in content
    ):
        return "must look like 'X-User: email', with the name of a claim"
    if name == "claim_header" and any(NEVER_FORWARDED.fullmatch(split_header(line)[0]) for line in content):
        return "names a header that the bridge sets itself"
    if name in ("command", "env", "cwd") and "\0" in "".join(content):
        return "must not hold a NUL character"
    if name == "command" and content and not re.match(r"(?i)(?!https?://|\w+=)\S", content[0]):
        return "must begin with a program. A URL comes before any flag, and a variable goes in --env"
    if name == "env" and not all(re.match(r"[^\s=]+(=|$)", each) for each in content):
        return "must look like NAME or NAME=VALUE"
    if name == "upstream_header" and not all(
        re.fullmatch(rf"\s*{_HEADER_NAME}\s*:[^\0-\10\n-\37]*\s*", line, re.ASCII) for line in content
    ):
        return "must look like 'Name: value'"
    if name in ("caller_header", "forward_header", "log_header") and not all(
        re.fullmatch(_HEADER_NAME, header, re.ASCII) for header in content
    ):
        return "must be the name of a header"
    if name == "forward_header" and any(map(NEVER_FORWARDED.fullmatch, content)):
        return "names a header that the bridge sets itself"
    if name == "log_header" and any(map(_CREDENTIAL.fullmatch, content)):
        return "names a header that holds a credential"
    if name.endswith("token") and not all(
        re.fullmatch(r"[!-~]+", token) for token in ([content] if name == "admin_token" else content)
    ):
        return "must not be empty, and may hold no space and only ASCII"
    return None


def _is_web_url(text: str) -> bool:
    try:
        url = URL(text)
        (url.raw_host or "").encode("idna")
        text.encode()
    except ValueError:
        return False
    return url.scheme in ("http", "https") and bool(url.host)


def is_secure_url(text: str) -> bool:
    """Nobody on the network can read or change what goes there."""
    if not (re.fullmatch(r"[!-\[\]-~]+", text) and _is_web_url(text)):  # a browser takes a backslash for a slash
        return False
    return URL(text).scheme == "https" or is_loopback(URL(text).host or "")


def parse_size(text: str) -> int:
    match = re.fullmatch(r"(\d{1,18}(?:\.\d+)?) ?([a-z]*)", text.strip().lower())
    if not match or match[2] not in _UNITS:
        raise ValueError("expected a number of bytes, or a size such as 64MiB")
    return int(float(match[1]) * _UNITS[match[2]])


def is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def keys_in(url: URL) -> list[str]:
    """The parts of its path that may be a key. Some services give each customer a URL of their own."""
    return _KEY_IN_PATH.findall("." + url.raw_path)


def masked_address(address: str) -> str:
    """For a URL without a query."""
    return _KEY_IN_PATH.sub("***", address)


def split_header(line: str) -> tuple[str, str]:
    name, _, content = line.partition(":")
    return name.strip(), content.strip()
