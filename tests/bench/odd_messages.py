"""Single messages that are costly to read. Each is a function, so that only one is in memory at a time."""

MB = 10**6
CUT_EMOJI = rb"\ud83d"


def repeated(piece, megabytes):
    return piece * (megabytes * MB // len(piece))


def many_keys():
    return b"{%b}" % b",".join(b'"k%d":0' % index for index in range(1_600_000))


def text(content):
    return b'{"content":[{"type":"text","text":"%b"}]}' % content


def array(item, megabytes):
    return b'{"content":[],"structuredContent":{"values":[%b0]}}' % repeated(item + b",", megabytes)


def request(params, method=b"tools/call"):
    return b'{"jsonrpc":"2.0","id":1,"method":"%b","params":%b}' % (method, params)


def plain_result():
    return text(repeated(b"x", 60))


def cancel_with_long_id():
    return b'{"jsonrpc":"2.0","method":"notifications/cancelled","params":{"requestId":"%b"}}' % repeated(b"x", 20)


RESULTS = {
    "60 MB result with one lone surrogate": lambda: text(repeated(b"x", 60) + CUT_EMOJI),
    "60 MB result of lone surrogates": lambda: text(repeated(CUT_EMOJI, 60)),
    "20 MB result of NaN": lambda: array(b"NaN", 20),
    "60 MB result of records, malformed": lambda: array(b'{"id":1}', 60).replace(b"0]", b"]"),
    "result with 1.6 million keys": many_keys,
}
BODIES = {
    "20 MB body of [NaN NaN": lambda: b"[" + repeated(b"NaN ", 20),
    "params with 1.6 million keys": lambda: request(many_keys()),
    "60 MB method": lambda: request(b"{}", repeated(b"x", 60)),
    "60 MB of nesting": lambda: request(repeated(b"[", 60)),
    "60 MB request with one lone surrogate": lambda: request(
        b'{"name":"any","arguments":%b}' % text(repeated(b"x", 60) + CUT_EMOJI)
    ),
}
