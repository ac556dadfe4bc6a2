"""A request in flight in either direction."""

import asyncio
from typing import TYPE_CHECKING

from msgspec import Raw

from bridge.errors import Failure
from bridge.upstream.connection import Connection
from bridge.upstream.credentials import Credentials
from bridge.upstream.ids import fresh_id
from bridge.wire.large import Encoded
from bridge.wire.message import Message

if TYPE_CHECKING:
    from bridge.upstream.channel import Channel


class Call:
    """A client's request. Each front subclasses it to say where the call's messages go."""

    channel: "Channel"
    started: float
    deadline: float
    id: int  # upstream; also its progress token there

    def __init__(self, message: Message, credentials: Credentials) -> None:
        self.message = message
        self.method = message.method
        self.credentials = credentials
        self.token = progress_token(message) if message.meta else None
        self.connection: Connection | None = None  # where it was last sent
        self.posting: asyncio.Task[None] | None = None
        self.cancelling: asyncio.Task[Failure | None] | None = None  # tells the upstream
        self.timer: asyncio.TimerHandle | None = None  # once it has outlasted one --request-timeout
        self.resent = False
        self.reported = False  # progress
        self.asked = False  # the server asked the client something meanwhile
        self.done = False

    def time_is_up(self) -> None:
        self.channel.check_deadline(self)

    def encode(self) -> Encoded:
        message = self.message
        if not self.token:
            return message.readdressed(self.id)
        return message.readdressed(self.id, {**message.params, "_meta": {**message.meta, "progressToken": self.id}})

    def accepted(self) -> None:
        """The upstream has taken the request."""

    def progressed(self, notification: bytes) -> None:
        pass

    def ended(self, outcome: Message | Failure) -> None:
        """Happens exactly once."""
        raise NotImplementedError


class AwaitedCall(Call):
    """A call whose outcome the bridge itself waits for."""

    def __init__(self, message: Message, credentials: Credentials) -> None:
        super().__init__(message, credentials)
        self.outcome: asyncio.Future[Message | Failure] = asyncio.get_running_loop().create_future()

    def ended(self, outcome: Message | Failure) -> None:
        if not self.outcome.done():
            self.outcome.set_result(outcome)


class Vouch(AwaitedCall):
    """A ping that only has to be accepted, to show that the upstream takes its credentials."""

    def __init__(self, credentials: Credentials) -> None:
        super().__init__(Message.of("ping"), credentials)

    def accepted(self) -> None:
        self.ended(self.message)


class Question:
    """A server's request. Its fresh id means that an answer can never reach a later connection."""

    timer: asyncio.TimerHandle

    def __init__(self, connection: Connection, message: Message) -> None:
        self.id = fresh_id()
        self.connection = connection
        self.message = message


def progress_token(message: Message) -> Raw | None:
    token = message.meta.get("progressToken")
    return token.copy() if token and bytes(token) != b"null" else None
