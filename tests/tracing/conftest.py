import os

import pytest


@pytest.fixture(autouse=True)
def no_inherited_variables(monkeypatch):
    """Else the spans would go to the developer's own collector."""
    for name in list(os.environ):
        if name.startswith("OTEL_"):
            monkeypatch.delenv(name)
