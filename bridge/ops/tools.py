"""/tools: asks an upstream what it offers."""

from functools import partial

from aiohttp import web

from bridge.core.base.caller import Caller
from bridge.core.calls.paging import list_all
from bridge.core.mount import Mount
from bridge.errors import shutting_down
from bridge.runtime.bridge import Bridge, borrowed


async def tools(bridge: Bridge, mount: Mount, _: web.Request, caller: Caller) -> web.Response:
    if bridge.process.draining or mount.retired:
        raise shutting_down()
    with borrowed(bridge.driver, mount, caller) as pooled:
        listed: bytes = await bridge.driver.wait(partial(list_all, "tools", pooled.conversation, caller.credentials))
    return web.json_response(body=b'{"tools":%b}' % listed)
