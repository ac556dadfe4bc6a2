"""JSON-RPC envelopes. The bridge rewrites ids; everything else keeps its bytes."""

from collections.abc import Mapping

from msgspec import Raw

from bridge.errors import Failure
from bridge.wire import rawjson
from bridge.wire.large import SLICE, Encoded, Large
from bridge.wire.rawjson import Buffer, Members, encode

_ID_STARTS = b'"-0123456789'
_NONE: Members = {}
_VERSION = Raw(b'"2.0"')


class Message:
    """A request (method and id), a notification (method alone) or a response (no method)."""

    __slots__ = ("_params", "error", "fields", "id", "is_request", "large", "meta", "method")

    def __init__(self, fields: Members, large: bool = False) -> None:
        self.fields = fields
        self.large = large
        self.method = method = rawjson.text(fields["method"]) if "method" in fields else ""
        # A copy, because a Raw keeps its whole source alive.
        raw_id = bytes(fields["id"]) if "id" in fields else b""
        self.id = raw_id = raw_id if raw_id and raw_id[0] in _ID_STARTS else b""
        self.is_request = method != "" and raw_id != b""
        # Some servers write `"error": null` beside a result.
        self.error = fields["error"] if "error" in fields and rawjson.is_object(fields["error"]) else None
        self.meta = _NONE  # params._meta, of a client's message only
        self._params: Members | None = None

    @classmethod
    def of(cls, method: str, params: object = None) -> "Message":
        return cls(rawjson.members(notification(method, params)))

    @property
    def params(self) -> Members:
        if self._params is None:
            self._params = rawjson.members_or_none(self.fields.get("params"))
        return self._params

    @property
    def size(self) -> int:
        return sum(map(len, self.fields.values()))

    def read_params(self) -> None:
        """Unlike `params`, raises one of rawjson.MALFORMED for what it cannot read."""
        if "params" in self.fields:
            self._params = params = rawjson.members(self.fields["params"])
            if "_meta" in params:
                self.meta = rawjson.members(params["_meta"])

    def encode(self, **replaced: object) -> bytes:
        return encode({"jsonrpc": _VERSION, **self.fields, **replaced})

    def readdressed(self, request_id: object, params: object = None) -> Encoded:
        envelope = {"jsonrpc": _VERSION, **self.fields, "id": request_id}
        if params is not None:
            envelope["params"] = params
        return Large(envelope) if self.large else encode(envelope)

    def encode_params(self, **replaced: object) -> bytes:
        return self.encode(params={**self.params, **replaced})


# How a request ends: with the server's response, or with the bridge's reason why there is none.
Outcome = Message | Failure


def client_name(client_info: Raw | None) -> str:
    return rawjson.text(rawjson.members_or_none(client_info).get("name"))[:100]


def is_batch(body: bytes | bytearray) -> bool:
    return not body.startswith(b"{") and body[:4096].lstrip()[:1] == b"["


def decode(body: bytes | bytearray) -> list[Message]:
    """The messages in one body or event. Raises one of rawjson.MALFORMED."""
    if body[:1] != b"{" and is_batch(body):
        return [Message(rawjson.members(item)) for item in rawjson.items(body)]
    return [Message(rawjson.members(body), len(body) > SLICE)]


def decode_from_client(body: bytes | bytearray) -> list[Message]:
    if not (body.isascii() or rawjson.is_utf8(body)):
        raise Failure("parse_error", "the body is not UTF-8")
    try:
        messages = decode(body)
    except rawjson.WRONG_SHAPE as error:
        raise Failure("invalid_request", f"the body is not a JSON-RPC message or batch: {error}") from None
    except rawjson.MALFORMED as error:
        raise Failure("parse_error", f"the body is not valid JSON: {error}") from None
    if not messages:
        raise Failure("invalid_request", "the batch is empty")
    for message in messages:
        if problem := _problem(message):
            failure = Failure("invalid_request", f"not a JSON-RPC message: {problem}")
            failure.request_id = message.id
            raise failure
    return messages


def _problem(message: Message) -> str | None:
    fields = message.fields
    if fields.get("jsonrpc") != _VERSION:
        return '"jsonrpc" must be "2.0"'
    if "method" not in fields:
        answers = "error" in fields or ("result" in fields and message.id)
        return None if answers else 'it needs a "method", or an "id" with a "result" or an "error"'
    if not message.method:
        return '"method" must be a string'
    if "id" in fields and not message.id:
        return '"id" must be a string or a number'
    try:
        message.read_params()
    except rawjson.WRONG_SHAPE:
        # JSON-RPC allows an array, and some clients write null.
        return None if memoryview(fields["params"])[0] in b"{[n" else '"params" must be an object'
    except rawjson.MALFORMED:
        return '"params" or its "_meta" has a key twice, or one that is not Unicode'
    return None


def our_id(raw: Buffer | None) -> int:
    """An id or token that the bridge gave out, also when it comes back as "7" or 7.0; else 0."""
    text = bytes(raw or b"")
    if text.isdigit() and len(text) <= 10:
        return int(text)
    try:
        number = float(text.strip(b'"'))
    except ValueError:
        return 0
    return int(number) if number.is_integer() else 0


def same_id(one: Buffer, other: Buffer) -> bool:
    return bool(rawjson.value(one) == rawjson.value(other))


def notification(method: str, params: object = None, **more: object) -> bytes:
    envelope = {"jsonrpc": _VERSION, **more, "method": method}
    return encode(envelope if params is None else {**envelope, "params": params})


def result(request_id: bytes, content: Mapping[str, object]) -> bytes:
    return encode({"jsonrpc": _VERSION, "id": Raw(request_id), "result": content})


def large_result(request_id: bytes, content: Mapping[str, object]) -> Large:
    return Large({"jsonrpc": _VERSION, "id": Raw(request_id), "result": content})


def error(request_id: bytes | None, failure: Failure) -> bytes:
    return encode({"jsonrpc": _VERSION, "id": Raw(request_id or b"null"), "error": failure.as_error()})


def response(request_id: bytes, outcome: Outcome) -> Encoded:
    return error(request_id, outcome) if isinstance(outcome, Failure) else outcome.readdressed(Raw(request_id))
