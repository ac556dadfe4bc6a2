"""Whether a call that has failed may be sent again, and what its client is told if not. No tool may run twice."""

from bridge.errors import MAY_HAVE_RUN, STATE_GONE, Failure, Kind
from bridge.wire import revisions


def cause(refusal: Failure | None, loss: Failure | None) -> Failure:
    """`refusal` is how sending the call failed, and `loss` how its connection ended. At least one has happened."""
    # Some servers refuse the credentials on a connection that they have forgotten.
    failure = loss if loss and (refusal is None or refusal.about_credentials) else refusal
    assert failure is not None
    return failure


def was_not_taken(refusal: Failure | None, other: Failure | None) -> bool:
    """A refusal alone proves nothing, since a tool may have run and given it.

    It does if the `other` is the same: that of a request which runs no tool, such as a ping.
    """
    return refusal is not None and (Kind.UNSENT in refusal.kind or refusal.disowns_like(other))


def is_harmless_twice(method: str) -> bool:
    return method in revisions.READS or method in revisions.SETTERS


def may_have_run(failure: Failure, *, state_gone: bool) -> Failure:
    return Failure(failure.reason, f"{failure} {STATE_GONE if state_gone else MAY_HAVE_RUN}", **failure.data)


def task_was_started(failure: Failure) -> Failure:
    """Under a reason that invites no client to call again."""
    return Failure(
        "upstream_lost", f"{failure} The tool had been started, as a task.", kind=failure.kind & Kind.REFUSED
    )
