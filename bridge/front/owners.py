"""Finds the process that must serve a request: this one, another replica, or this one after an adoption."""

import asyncio
import time
from collections.abc import Iterator
from contextlib import contextmanager

from aiohttp import web

from bridge.errors import Failure
from bridge.front import relay
from bridge.front.exchange import Exchange
from bridge.sessions.session import Session, binding_of, key_of
from bridge.sessions.site import Site
from bridge.sessions.store import Peer

PATIENCE = 10.0  # long enough for a dead owner's lease to run out
_PAUSE = 0.1


def at_hand(site: Site, exchange: Exchange, session_id: str) -> Session | None:
    """The usual case, which needs no waiting: the session is here, and knows the caller's credentials."""
    session, caller = site.registry.sessions.get(session_id), exchange.caller
    if session is None or site.draining or not site.store.sure or session.transport != Session.transport:
        return None
    known = caller.credentials is session.trusted or caller.credentials == session.trusted
    return session if known and session.binding == binding_of(session_id, caller) else None


async def find(
    site: Site, exchange: Exchange, session_id: str, transport: str = Session.transport
) -> Session | web.StreamResponse:
    """The session if it is here, else the response of the replica that has it."""
    store, sessions = site.store, site.registry.sessions
    if not store.sure:
        await store.make_sure()
    found: Session | web.StreamResponse | None = sessions.get(session_id)
    if found is None or (site.draining and store.shared and exchange.requests):
        with _passing_on(site, exchange):
            # New work at a draining owner waits for the session's calls to end, then follows it to the next.
            # Not while the client owes an answer, though, which it may need this request for.
            while (session := sessions.get(session_id)) and session.movable and not session.channel.questions:
                await asyncio.sleep(_PAUSE / 2)
            found = await _elsewhere(site, exchange, session_id)
    if isinstance(found, Session):
        _check(exchange, session_id, found.binding, found.transport == transport)
    return found


def _check(exchange: Exchange, session_id: str, binding: str, fits: bool) -> None:
    if not fits or binding != binding_of(session_id, exchange.caller):
        raise Failure("session_unknown", "the session is unknown or has ended. Send `initialize` again.")


async def _elsewhere(site: Site, exchange: Exchange, session_id: str) -> Session | web.StreamResponse:
    store, key = site.store, key_of(session_id)
    owner = None if relay.HEADER in exchange.request.headers else store.known_owner(key)
    if owner and (response := await _forward(site, exchange, owner)) is not None:
        return response
    for pause in _attempts():
        await asyncio.sleep(pause)
        if session := site.registry.sessions.get(session_id):
            return session
        try:
            record = await store.look_up(key)
        except Failure as failure:
            if failure.reason == "store_settling":
                continue
            if (
                failure.reason == "store_unavailable"
                and (response := await at_maker(site, exchange, session_id)) is not None
            ):
                return response
            raise
        # Its maker may not have been able to register it.
        if record is None and (response := await at_maker(site, exchange, session_id)) is not None:
            return response
        fits = record is not None and record.upstream == site.upstream.name
        _check(exchange, session_id, record.binding if record else "", fits)
        assert record is not None
        owner = await store.peer(record.owner) if record.owner not in ("", store.id) else None
        if owner is None:
            _check(exchange, session_id, record.binding, record.transport == Session.transport)
            if site.draining:
                owner = _substitute(site, exchange)
            elif adopted := await store.adopt(key, record):
                return site.registry.restore(session_id, exchange.caller, adopted)
        if owner and (response := await _forward(site, exchange, owner)) is not None:
            return response
    raise _no_owner()


async def at_maker(site: Site, exchange: Exchange, handle: str) -> web.StreamResponse | None:
    """The response of the replica that made a handle. None if that is this one, or gone."""
    if relay.HEADER in exchange.request.headers:
        return None
    with _passing_on(site, exchange):
        peer = await site.store.maker(handle)
        return await _forward(site, exchange, peer) if peer else None


async def hand_over(site: Site, exchange: Exchange) -> web.StreamResponse:
    """New work for a replica that is draining: a balancer may not know that yet."""
    with _passing_on(site, exchange):
        for pause in _attempts():
            await asyncio.sleep(pause)
            if (response := await _forward(site, exchange, _substitute(site, exchange))) is not None:
                return response
    raise _no_owner()


@contextmanager
def _passing_on(site: Site, exchange: Exchange) -> Iterator[None]:
    """A shutdown waits for such requests, unless they are streams without end."""
    ends = any(message.method != "subscriptions/listen" for message in exchange.messages)
    site.passing_on += ends
    try:
        yield
    finally:
        site.passing_on -= ends


def _substitute(site: Site, exchange: Exchange) -> Peer:
    if relay.HEADER in exchange.request.headers:
        raise relay.not_here()
    peer = site.store.any_peer()
    if peer is None:
        raise site.closed()
    return peer


async def _forward(site: Site, exchange: Exchange, peer: Peer) -> web.StreamResponse | None:
    return await relay.forward(site, peer, exchange.request, exchange.body, exchange.requests)


def _attempts() -> Iterator[float]:
    """The pause before each. One that a draining owner has held for long does not use up the rest."""
    spent = 0.0
    while spent < PATIENCE:
        started = time.monotonic()
        yield _PAUSE if spent else 0
        spent += max(min(time.monotonic() - started, 1.0), 0.001)


def _no_owner() -> Failure:
    return Failure("owner_unreachable", f"no replica took the request within {PATIENCE:g} s. Check --advertise.")
