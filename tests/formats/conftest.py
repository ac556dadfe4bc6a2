import os

from tests.support.home import home
from tests.support.processes import WINDOWS
from tests.support.redis import store

__all__ = ["home", "store"]

# That test changes the registry, so it needs the Windows of its own that `make test-windows` gives it.
collect_ignore = [] if WINDOWS and os.environ.get("OWN_WINDOWS") else ["windows"]
