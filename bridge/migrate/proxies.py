"""Whether a client would ask a proxy for the bridge's URL. That is plain http, so the proxy would read its keys.

Clients differ in which variables they follow, so any doubt counts. Claude Code uses HTTPS_PROXY for http too, and
where `no_proxy` and `NO_PROXY` are both set it reads only the first.
"""

import os
import re
import urllib.request
from collections.abc import Iterator, Mapping
from pathlib import Path

from bridge.migrate import search
from bridge.migrate.clients import Client
from bridge.migrate.files import File
from bridge.migrate.output import short
from bridge.migrate.trees import as_object, at

_PROXY = re.compile(r"(?i)(https?|all)_proxy")
_ASSIGNMENT = re.compile(r"(?m)^[ \t]*(?:export[ \t]+)?(\w+)[ \t]*=[ \t]*[\"']?([^\"'#\r\n]*)")


def in_the_way(client: Client, host: str) -> str | None:
    """Why that client's entries must not point at this host. Raises UsageError for a file that is broken."""
    advice = f"so the proxy would get the entry's keys in clear. Add {host} to"
    for where, variables in _environments(client):
        if proxy := next((name for name in variables if _PROXY.fullmatch(name) and variables[name]), None):
            lists = {name: variables[name] for name in variables if name.lower() == "no_proxy"} or {"NO_PROXY": ""}
            lacking = [name for name, text in lists.items() if text != "*" and host not in re.split(r"[\s,]+", text)]
            if lacking:
                return f"{where} sets {proxy}, {advice} {' and '.join(lacking)} there."
    # Without such variables, these two calls read the settings of macOS or Windows.
    if "http" in urllib.request.getproxies() and not any(map(_PROXY.fullmatch, os.environ)):
        return None if urllib.request.proxy_bypass(host) else f"the system has a proxy, {advice} its exceptions."
    return None


def _environments(client: Client) -> Iterator[tuple[str, Mapping[str, str]]]:
    yield "this shell", os.environ
    for path in search.existing(client.environments):
        yield short(path), {**os.environ, **_variables_in(path)}


def _variables_in(path: Path) -> dict[str, str]:
    if path.name == ".env":
        return dict(_ASSIGNMENT.findall(File(path, as_text=True).text.removeprefix("\ufeff")))
    return {name: str(text) for name, text in as_object(at(search.read(path).content, ("env",))).items()}
