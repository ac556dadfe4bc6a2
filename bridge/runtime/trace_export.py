"""Sets up the OpenTelemetry SDK from the OTEL_ variables. It is optional, and so is imported late."""

import logging
import os
from typing import TYPE_CHECKING

from bridge.version import version

if TYPE_CHECKING:
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import SpanExporter

NAME = "mcp-sse-bridge"
_OTLP_EXPORTERS = {"http/protobuf": "otlp_proto_http", "grpc": "otlp_proto_grpc"}


def variable(name: str) -> str:
    return os.environ.get(f"OTEL_{name}", "").strip()


def otlp_variable(name: str) -> str:
    return variable(f"EXPORTER_OTLP_TRACES_{name}") or variable(f"EXPORTER_OTLP_{name}")


def new_provider(exporters: set[str]) -> "TracerProvider":
    from opentelemetry.sdk.resources import Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    # It would quote every malformed tracestate, so that any client could fill the log.
    logging.getLogger("opentelemetry.trace.span").setLevel(logging.ERROR)
    logging.getLogger("opentelemetry.util.re").addFilter(_hide_header)

    resource = Resource.create()
    if str(resource.attributes["service.name"]).startswith("unknown_service"):
        resource = resource.merge(Resource({"service.name": NAME}))
    resource = Resource({"service.version": version()}).merge(resource)
    provider = TracerProvider(resource=resource, shutdown_on_exit=False)
    for exporter in [_exporter(name) for name in exporters]:
        provider.add_span_processor(BatchSpanProcessor(exporter))
    return provider


def _hide_header(record: logging.LogRecord) -> bool:
    """The SDK quotes an exporter's header that it cannot read, and those hold API keys."""
    record.msg = "ignored an entry of the OTLP headers that is not a URL-encoded name=value"
    record.args = ()
    return True


def _exporter(name: str) -> "SpanExporter":
    from importlib import metadata

    entry = name
    if name == "otlp":
        protocol = otlp_variable("PROTOCOL").lower() or "http/protobuf"
        if protocol not in _OTLP_EXPORTERS:
            raise ValueError(f"the OTLP protocol must be http/protobuf or grpc, not {protocol}")
        entry = _OTLP_EXPORTERS[protocol]
    for found in metadata.entry_points(group="opentelemetry_traces_exporter", name=entry):
        exporter: SpanExporter = found.load()()
        return exporter
    raise ImportError(entry) if name == "otlp" else ValueError(f"no traces exporter named {name} is installed")
