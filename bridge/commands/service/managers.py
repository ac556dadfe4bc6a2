"""The interface of a service manager. Each knows one service: the user's bridge."""

import os
import shlex
import subprocess
import sys
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from bridge.errors import UsageError
from bridge.places import user_file

NAME = "mcp-sse-bridge"
POLL_SECONDS = 0.1
ANSWER_SECONDS = 20
STOP_SECONDS = 600  # only a backstop: the manager kills the bridge at the time that the definition gives


@dataclass(frozen=True)
class Job:
    """What the manager knows under the service's name."""

    source: str = ""  # the definition that it has loaded, if any
    running: bool = False
    starting: bool = False


def command(module: str = "bridge") -> list[str]:
    """-P keeps a folder named `bridge` in the working directory from being imported."""
    return [sys.executable, "-P", "-m", module, "--config", str(user_file())]


class Manager(ABC):
    """The user's service manager. A method raises UsageError if the manager is absent or refuses."""

    file: Path  # the definition
    log: str  # a command that shows the log

    @abstractmethod
    def environment(self) -> dict[str, str]:
        """The variables that it gives to every service."""

    @abstractmethod
    def definition(self, variables: Mapping[str, str], stop_seconds: int) -> bytes: ...

    @abstractmethod
    def job(self) -> Job: ...

    @abstractmethod
    def enable(self) -> None:
        """Have the definition start at login."""

    @abstractmethod
    def start(self) -> None: ...

    @abstractmethod
    def reload(self) -> None: ...

    @abstractmethod
    def stop(self) -> None:
        """Returns once the bridge has drained."""

    def make_folder(self) -> None:
        self.file.resolve().parent.mkdir(parents=True, exist_ok=True)

    def remove(self) -> None:
        self.file.unlink(missing_ok=True)

    def owns(self, job: Job) -> bool:
        """A manager serves the whole login, so under another HOME the same name is somebody else's service."""
        return bool(job.source) and os.path.realpath(job.source) == os.path.realpath(self.file)


def own_job(manager: Manager) -> Job:
    """Empty if the manager is out of reach, or has loaded another definition than this user's."""
    try:
        job = manager.job()
    except UsageError:
        return Job()
    return job if manager.owns(job) else Job()


def run_tool(*words: str, check: bool = True, seconds: float = ANSWER_SECONDS) -> str:
    try:
        done = subprocess.run(words, stdin=subprocess.DEVNULL, capture_output=True, timeout=seconds)
    except OSError as error:
        raise UsageError(f"cannot run {words[0]}: {error.strerror}") from None
    except subprocess.TimeoutExpired:
        raise UsageError(f"`{shlex.join(words)}` did not end within {seconds} s") from None
    if check and done.returncode:
        said = done.stderr.decode(errors="replace").strip() or f"exit status {done.returncode}"
        raise UsageError(f"`{shlex.join(words)}` failed: {said}")
    return os.fsdecode(done.stdout)
