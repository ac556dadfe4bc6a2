"""Makes a message fit the schema, where its meaning is plain. What needs no mending comes back as the same object."""

from collections.abc import Callable

from bridge.wire.message import Message

# Takes a constant phrase for one kind of mending.
Note = Callable[[str], object]


class UnusableError(Exception):
    """The text says why, and quotes nothing."""


def response(method: str, message: Message, note: Note) -> Message:
    """A server's response to a request of that method. Raises UnusableError."""
    fields = message.fields
    if "result" not in fields and not message.error:
        raise UnusableError("it has neither a result nor an error")
    if "result" in fields and "error" in fields:
        note("a response has both a result and an error")
        surplus = "result" if message.error else "error"
        return Message({key: raw for key, raw in fields.items() if key != surplus}, message.large)
    return message


def from_server(message: Message, note: Note) -> Message:
    """A server's request or notification."""
    return message


def from_client(message: Message, note: Note) -> Message:
    """A client's request or notification."""
    if not message.params and bytes(message.fields.get("params", b"")) in (b"null", b"[]"):
        note("a request's params are null or an empty array")
        return Message({key: raw for key, raw in message.fields.items() if key != "params"})
    return message
