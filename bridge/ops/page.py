"""The status page: a static file that reads /sessions."""

import base64
import hashlib
import re
from functools import cache
from pathlib import Path

from aiohttp import web

from bridge.core.caller import Caller


@cache
def _page() -> tuple[str, str]:
    html = Path(__file__).with_name("status.html").read_text(encoding="utf-8")
    (script,) = re.findall(r"<script>(.*?)</script>", html, re.DOTALL)
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    policy = f"default-src 'none'; script-src 'sha256-{digest}'; style-src 'unsafe-inline'; connect-src 'self'"
    return html, policy + "; img-src data:; form-action 'none'; frame-ancestors 'none'"


async def page(_: web.Request, __: Caller) -> web.Response:
    html, policy = _page()
    return web.Response(text=html, content_type="text/html", headers={"Content-Security-Policy": policy})
