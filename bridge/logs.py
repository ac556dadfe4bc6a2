"""Logging. Event names are constants, and whatever a peer wrote goes in a field, where it is escaped."""

import logging
import sys

import structlog

_MAX_PAYLOAD = 2000

log = structlog.get_logger()


class _Payloads:
    """Checked before each message, where even a disabled log call would cost too much."""

    enabled = False

    def log(self, direction: str, body: bytes | bytearray) -> None:
        log.debug(direction, payload=body[:_MAX_PAYLOAD].decode(errors="replace"))


payloads = _Payloads()


def _hide_request(record: logging.LogRecord) -> bool:
    """aiohttp's errors quote the request line or a header, which may hold a credential."""
    error = record.exc_info[1] if record.exc_info else None
    if quotes := type(error).__module__.startswith("aiohttp."):
        log.info("refused a malformed HTTP request", cause=type(error).__name__)
    return not quotes


server_logger = logging.getLogger("bridge.server")
server_logger.addFilter(_hide_request)


class _Libraries(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        error = record.exc_info[1] if record.exc_info else None
        log.log(record.levelno, "library", logger=record.name, text=record.getMessage(), exc_info=error)


def configure(level: str, form: str) -> None:
    renderer: structlog.typing.Processor = (
        structlog.processors.JSONRenderer()
        if form == "json"
        else structlog.dev.ConsoleRenderer(
            colors=False,
            repr_native_str=True,
            pad_event_to=0,
            sort_keys=False,
            exception_formatter=structlog.dev.plain_traceback,
        )
    )
    structlog.configure(
        processors=[
            structlog.processors.add_log_level,
            structlog.processors.TimeStamper(fmt="iso"),
            structlog.processors.format_exc_info,  # plain, because a rich traceback shows local variables
            renderer,
        ],
        wrapper_class=structlog.make_filtering_bound_logger(level),
        logger_factory=structlog.WriteLoggerFactory(sys.stderr),
        cache_logger_on_first_use=True,
    )
    logging.basicConfig(level=logging.WARNING, handlers=[_Libraries()], force=True)
    payloads.enabled = level == "debug"
