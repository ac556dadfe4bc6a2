"""Finds out why an upstream does not work, for a person who is waiting to hear."""

from functools import partial

from yarl import URL

from bridge import logs
from bridge.core.base.caller import NO_CREDENTIALS
from bridge.core.mount import Mount
from bridge.core.status import health
from bridge.errors import Failure
from bridge.runtime.bridge import Bridge, borrowed
from bridge.upstream import discovery
from bridge.upstream.client import UpstreamClient
from bridge.upstream.server import Server
from bridge.values import masked_address
from bridge.wire import scrub, urls


async def diagnose(server: Server, failure: Failure, cause: str, *, whole: bool = False) -> dict[str, str]:
    """The cause, the error and the fix. `cause` is what the failure alone suggests, and requests may better it.

    Only with `whole` does the fix show what may be a key in a URL.
    """
    upstream = server.dialer.upstream
    found = None
    if cause in ("buffering_proxy", "wrong_path") and not await server.reachable():
        cause = "unreachable"
    elif cause in ("buffering_proxy", "wrong_path") and server.client and server.transport == "sse":
        found = await streamable_url(server.client, beside=cause == "wrong_path")
        cause = "streamable_http" if found else cause
    fix = health.fix_for(cause, failure, upstream.url, found, str if whole else masked_address)
    return {"cause": cause, "error": str(failure).removesuffix(upstream.advice).removesuffix(fix).strip(), "fix": fix}


async def streamable_url(client: UpstreamClient, *, beside: bool, name: str | None = None) -> URL | None:
    """Where the server speaks Streamable HTTP: at its own URL, or `beside` its /sse."""
    own = client.upstream.url
    for url in filter(None, (own, urls.mcp_beside(own) if beside else None)):
        if await discovery.speaks_streamable_http(client, url, name):
            return url.with_query(None)
    return None


async def try_once(bridge: Bridge, mount: Mount) -> None:
    """Say at the terminal whether an upstream works. It leaves no connection, since some servers take only one."""
    upstream = mount.upstream
    server = bridge.servers[upstream]
    if upstream.settings.command and await server.reachable():
        return  # it may take long to start, or do something when it does
    record = mount.status.health
    record.keep_quiet(True)
    try:
        with borrowed(bridge.driver, mount) as pooled:
            await bridge.driver.wait(partial(pooled.conversation.greet, NO_CREDENTIALS))
            if not (pooled.busy or pooled.audience.watchers or pooled.server_state.at_stake):
                with bridge.driver:
                    pooled.conversation.line.disconnect()
        lines = [f"ok    upstream {upstream.shown} works"]
    except Failure as failure:
        if failure.denies_client:
            lines = [f"note  upstream {upstream.shown} wants credentials. The bridge passes on those of each client."]
        elif mount.retired:
            return
        else:
            found = await diagnose(server, failure, record.cause or health.cause_of(failure, opened=False))
            lines = [f"FAIL  {found['error']}", f"      {found['fix']}", "      The bridge goes on, and tries again."]
    finally:
        record.keep_quiet(False)
    logs.stdout.print("\n".join(map(scrub.printable, lines)))
