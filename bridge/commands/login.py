"""`login` and `logout`: a person's login to one upstream."""

from dataclasses import replace
from functools import partial
from pathlib import Path

from bridge import logs, places
from bridge.auth import flow, grants
from bridge.auth.issuer import OAuthError
from bridge.auth.source import trust_for_issuers
from bridge.auth.vault import Vault
from bridge.commands.service import reload_if_running
from bridge.core.base.caller import NO_CREDENTIALS
from bridge.core.base.clock import Clock
from bridge.core.base.upstream import Upstream
from bridge.errors import Failure, UsageError
from bridge.migrate.files import File
from bridge.runtime.bridge import Bridge, borrowed
from bridge.settings import Settings, conflict_in_login
from bridge.shell import command_line
from bridge.values import is_loopback
from bridge.wire import scrub


async def login(settings: Settings, table: tuple[Path, str] | None) -> bool:
    """`table` is the file and the name of the upstream, if it has those. Its settings then get to use the login."""
    logs.configure("error", "text")
    own = replace(settings, upstream_login=True)
    if conflict := conflict_in_login(own):
        raise UsageError(f"the upstream {conflict}")
    upstream = Upstream("", own, Clock())
    try:
        challenge = await _challenge(own)
        stored = await flow.log_in(upstream, challenge, lambda link: _say(f"Log in with your browser:\n\n    {link}\n"))
        _say(f"Logged in to {upstream.shown}, at {stored.issuer}.")
        if table and not settings.upstream_login:
            _use_login(*table)
        await _greet(Bridge(own))
    except (OAuthError, Failure) as error:
        _say(f"FAIL  {str(error).removesuffix('.')}.")
        return False
    _say("The server accepts the login.")
    if not table:
        url = command_line(upstream.address)
        _say(f"`mcp-sse-bridge stdio {url}` uses it, and so does `mcp-sse-bridge {url} --upstream-login`.")
    return True


async def logout(settings: Settings) -> bool:
    if settings.command:
        raise UsageError("a command has no login")
    upstream = Upstream("", settings, Clock())
    vault = Vault(upstream.url)
    if not vault.path.exists():
        _say(f"There is no login to {upstream.shown}.")
        return True
    try:
        async with vault.locked():
            try:
                stored = vault.read()
            except OAuthError:
                stored = None
            vault.write(None)
    except OAuthError as error:
        _say(f"FAIL  {error}.")
        return False
    _say(f"Logged out of {upstream.shown}.")
    if stored and stored.token and stored.revocation_endpoint:
        try:
            await grants.revoke(stored.revocation_endpoint, stored.client, trust_for_issuers(settings), stored.token)
        except OAuthError as error:
            _say(f"The issuer has not revoked the token: {error}.")
    return True


class _NoToken:
    """Only notes how the upstream refuses a stranger."""

    advice = challenge = ""
    secrets = ()

    async def token(self) -> str:
        return ""

    def accepted(self) -> None:
        pass

    async def replace(self, refused: str, status: int, challenge: str) -> bool:
        self.challenge = self.challenge or challenge
        return False

    async def close(self) -> None:
        pass


async def _challenge(settings: Settings) -> str:
    """Empty for a server that lets anyone connect, and perhaps guards only its tools."""
    bridge = Bridge(settings)
    client = bridge.client_of(bridge.mounts[""])
    assert client is not None
    client.use(stranger := _NoToken())
    try:
        await _greet(bridge)
    except Failure as failure:
        if not failure.about_credentials:
            raise
    return stranger.challenge


async def _greet(bridge: Bridge) -> None:
    mount = bridge.mounts[""]
    await bridge.start()
    try:
        with borrowed(bridge.driver, mount) as pooled:
            await bridge.driver.wait(partial(pooled.conversation.greet, NO_CREDENTIALS))
    finally:
        await bridge.close()


def _use_login(path: Path, name: str) -> None:
    try:
        file = File(path, is_toml=True)
        own = {**file.content, **file.content["upstreams"][name]}
        exposed = own.get("public_url") or own.get("allow_host") or not is_loopback(str(own.get("host", "localhost")))
        if exposed and not (own.get("token") or own.get("jwt_issuer") or own.get("allow_anyone")):
            raise UsageError("other machines can reach that bridge, and it will start only with token or jwt_issuer")
        file.replace(file.edited({("upstreams", name, "upstream_login"): True})[0])
    except UsageError as error:
        _say(f"Add `upstream_login = true` to [upstreams.{name}] yourself, since {error}.")
        return
    reloaded = path == places.user_file() and reload_if_running()
    _say(f"Set upstream_login for {name} in {path}. " + ("The service has it." if reloaded else "Reload the bridge."))


def _say(text: str) -> None:
    print("\n".join(map(scrub.printable, text.split("\n"))), flush=True)
