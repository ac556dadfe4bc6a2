"""The command line."""

import gc
import sys
from importlib import import_module


def main() -> None:
    """Imports take most of the start, so they run without the collector and without what is never used."""
    gc.disable()
    if "rich" not in sys.modules:
        sys.modules["rich"] = None  # type: ignore[assignment]  # structlog loads it if it can, for coloured tracebacks
        import_module("structlog")
        del sys.modules["rich"]
    from bridge.commands.cli import execute

    # What exists by now lives for good, and nearly all that a call allocates is freed without the collector.
    gc.freeze()
    gc.set_threshold(20_000, 20, 20)
    gc.enable()
    execute()
