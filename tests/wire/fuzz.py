"""Arbitrary bytes into everything that parses them. As a script it runs under atheris: `make fuzz`."""

import json
import sys
from contextlib import suppress


def exercise(data):
    from bridge.errors import Failure
    from bridge.wire import message, rawjson, sse
    from bridge.wire.event_id import EventId
    from bridge.wire.skim import Skimmer

    parser, middle = sse.Parser(64), len(data) // 2
    parser.feed(data[:middle])
    parser.feed(data[middle:] + b"\n\n")
    skimmer = Skimmer()
    skimmer.feed(data)
    skimmer.finish()
    message.our_id(skimmer.id)
    sse.data_in(data)
    assert rawjson.repaired(data) == data.decode(errors="replace").encode()
    try:
        found = rawjson.members(data, limit=8)  # so low that a short input takes the path of a long one
    except rawjson.MALFORMED:
        pass
    else:
        assert found == rawjson.members(data)
        if rawjson.is_utf8(data) and len(data) < 500:  # a longer one may nest too deep for `json`
            expected = json.loads(data.decode())
            assert repr({key: json.loads(bytes(raw).decode()) for key, raw in found.items()}) == repr(expected)
    EventId.decode(data.decode("latin-1"))

    messages = []
    with suppress(*rawjson.MALFORMED):
        messages += message.decode(data)
    with suppress(Failure):
        messages += message.decode_from_client(data)
    for decoded in messages:
        message.our_id(decoded.id)
        message.same_id(decoded.id, data)
        again = message.decode(sse.one_line(decoded.encode_params(_meta=decoded.meta)))
        assert again[0].method == decoded.method


if __name__ == "__main__":
    import atheris

    with atheris.instrument_imports(include=["bridge.wire"]):
        exercise(b"")
    atheris.Setup(sys.argv, exercise)
    atheris.Fuzz()
