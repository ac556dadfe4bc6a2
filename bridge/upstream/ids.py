"""Ids for everything that the bridge sends."""

import secrets

# Unique across the process, since some servers broadcast every reply. Some hold an id in 32 bits or ignore 0.
_LAST = 2**31 - 1
_previous = secrets.randbelow(_LAST)


def fresh_id() -> int:
    global _previous
    _previous = _previous % _LAST + 1
    return _previous
