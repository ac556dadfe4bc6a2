import pytest

from tests.support.processes import COMMAND, Process, free_port


@pytest.fixture
def spawn(tmp_path):
    """spawn(*args, port=, env=, cwd=) starts a process that ends with the test."""
    started = []

    def spawn(*args, **options):
        started.append(Process(args, tmp_path / f"process-{len(started)}.log", **options).start())
        return started[-1]

    yield spawn
    for process in reversed(started):
        process.kill()
        print(f"--- {process.args}\n{process.output[-4000:]}")


@pytest.fixture
def bridge(spawn):
    """bridge(*args) runs the installed command on a free port. `.url` is its /mcp."""
    started = []

    def bridge(*args, port=None, **options):
        port = port or free_port()
        process = spawn(COMMAND, *args, "--port", port, port=port, **options)
        process.url = process.base + "/mcp"
        started.append(process)
        return process

    yield bridge
    for process in started:
        assert "Traceback" not in process.output
