"""Runs the server scenarios of @modelcontextprotocol/conformance, and judges their results."""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support.processes import NODE_MODULES, free_port, program, unavailable

PACKAGE = NODE_MODULES / "@modelcontextprotocol/conformance"
REQUIRED = {"2025-11-25": 30, "2026-07-28": 37}


def start_fixture(spawn):
    """Start the SSE-only fixture server. The process's `.url` is its /sse."""
    port = free_port()
    process = spawn(sys.executable, Path(__file__).with_name("server.py"), port, port=port)
    process.url = process.base + "/sse"
    return process


def required_scenarios(revision):
    listing = (PACKAGE / f"requirements/{revision}.yaml").read_text(encoding="utf-8")
    return re.findall(r"- (\S+)", re.search(r"^server:\n((?:  - .+\n)+)", listing, re.MULTILINE)[1])


def run_suite(url, revision, tmp_path):
    """Assert that every scenario that `revision` requires passes at `url`. Return the ids of their warnings.

    The suite also runs scenarios that it does not score. Those are ignored.
    """
    if not PACKAGE.exists():
        unavailable("the conformance suite is not installed: run `make test-node`")
    required = required_scenarios(revision)
    assert len(required) == REQUIRED[revision]

    results = Path(tempfile.mkdtemp(prefix=f"conformance-{revision}-", dir=tmp_path))
    options = ["--url", url, "--requirements", revision, "--output-dir", results]
    run = subprocess.run(
        [program("node"), PACKAGE / "dist/index.js", "server", *options],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
        timeout=150,
    )
    checks = {}
    for path in results.glob("*/checks.json"):
        scenario = re.fullmatch(r"server-(.+)-\d{4}-\d\d-\d\dT.+", path.parent.name)[1]
        checks[scenario] = json.loads(path.read_text(encoding="utf-8"))

    problems, warnings = [], set()
    for scenario in required:
        if not checks.get(scenario):
            problems.append(f"{scenario}: did not run")
        for check in checks.get(scenario, []):
            if check["status"] == "WARNING":
                warnings.add(check["id"])
            elif check["status"] not in ("SUCCESS", "INFO"):  # a skipped check proves nothing
                problems.append(f"{scenario}: {check['id']}: {check['status']}: {check.get('errorMessage')}")
    assert not problems, "\n".join([*problems, f"Details are in {results}", run.stdout[-2000:]])
    assert run.returncode == 0, run.stdout[-4000:]
    return warnings
