"""The real clients: how each is configured and started, and where it reports errors."""

import asyncio
import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import time
import uuid
from contextlib import suppress
from pathlib import Path

import pytest
import tomli_w

from tests.peers.clients import models
from tests.support.processes import COMMAND, ROOT, program, unavailable

HERE = Path(__file__).parent
SCRIPTS = HERE / "scripts"
PATIENCE = 90  # Only turns a hang into a failure that shows the program's output.
CONNECTING_SECONDS = 40  # Longer than any of these programs tries to connect.
NOT_RUN = (
    "Not run: the connection to the server was replaced, and what earlier calls set up there is gone. "
    "Set that up again, then repeat the call."
)


def installed(path):
    return str(path) if path.exists() else unavailable(f"{path.name} is not installed: run `make test-clients`")


def node_program(name):
    return installed(HERE / "node_modules/.bin" / name)


def node_script(name, package):
    installed(HERE / "node_modules" / package)
    return [program("node"), SCRIPTS / name]


def clients_python():
    return installed(ROOT / ".peers/clients/bin/python")


def clean_environment(folder):
    """Nothing of the user's: empty folders under `folder`, and a PATH with only Node and the system's programs."""
    names = [
        "HOME",
        "TMPDIR",
        "XDG_RUNTIME_DIR",
        *(f"XDG_{kind}_HOME" for kind in ("CONFIG", "CACHE", "DATA", "STATE")),
    ]
    folders = {name: folder / name.lower() for name in names}
    for each in folders.values():
        each.mkdir(mode=0o700, parents=True)
    path = os.pathsep.join([str(Path(program("node")).parent), os.defpath])
    return {"PATH": path, "LANG": "C.UTF-8", **{name: str(each) for name, each in folders.items()}}


def value(result):
    """The server's answer, without what a program puts around it for its model. An error is returned whole."""
    found = re.search(r"<([A-Za-z0-9]+)>", result)
    return found[1] if found else result


def write(path, text):
    path.parent.mkdir(exist_ok=True)
    path.write_text(text)


class Program:
    """One run of a client, with one MCP server named `old`. The `launch` fixture starts and ends it.

    A URL that ends in /sse is reached by the old transport, and each client puts an ID of its own for `{id}` in one.
    `timeout` replaces the program's limit for one call, in seconds, and `answer` is what its user fills into any form.
    With `stdio`, Claude Code and Codex start `mcp-sse-bridge stdio URL` as a command.

    Given a list of answers, a script around a library opens a client for each. A turn's first call goes to the first
    of them, and so on. A script around the Python or TypeScript SDK runs `times` times over.
    """

    model_class = models.Plain
    speaks_sse = answers_questions = True
    pinned = False  # It speaks only 2026-07-28.
    error_line = re.compile(r"(?i)error|warn|fail|exception|traceback")
    harmless = ()  # Phrases in what a program says whatever its server does.

    def __init__(self, folder, url, token=None, timeout=None, answer=None, project=None, times=1, stdio=False):
        self.url, self.token, self.timeout, self.answer, self.times = url, token, timeout, answer, times
        self.headers = {"Authorization": f"Bearer {token}"} if token else {}
        self.transport = "sse" if url.endswith("/sse") else "http"
        self.pids = folder / "pids"  # of each start of that command
        noted = ["-c", 'echo $$ >> "$0"; exec "$@"', str(self.pids), COMMAND, "stdio", url]
        self.command = {"command": "sh", "args": noted} if stdio else None
        self.env, self.model = clean_environment(folder), self.model_class()
        self.home, self.project, self.log = Path(self.env["HOME"]), project or folder / "project", folder / "output.log"
        self.project.mkdir(exist_ok=True)
        self.process = None

    def prepare(self, model_url):
        """Write the program's configuration, and return its command."""
        raise NotImplementedError

    def as_json(self, model_url):
        run = {name: getattr(self, name) for name in ("transport", "token", "timeout", "times")}
        answers = self.answer if isinstance(self.answer, list) else [self.answer]
        clients = [{"url": self.url.format(id=uuid.uuid4()), "answer": answer} for answer in answers]
        return json.dumps({**run, "clients": clients, "model": model_url})

    async def start(self, model_url):
        command = self.prepare(model_url)
        with self.log.open("ab") as log:
            streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            self.process = await asyncio.create_subprocess_exec(
                *command, env=self.env, cwd=self.project, start_new_session=True, **streams
            )

    async def next_turn(self):
        """Wait until the program asks the model again. If it ends instead, return None."""
        turn, ended = asyncio.create_task(self.model.turns.get()), asyncio.create_task(self.process.wait())
        done, pending = await asyncio.wait([turn, ended], timeout=PATIENCE, return_when=asyncio.FIRST_COMPLETED)
        for task in pending:
            task.cancel()
        if not done:
            pytest.fail(f"{type(self).__name__} neither asked the model nor ended")
        self.turn = turn.result() if turn in done else None
        return self.turn

    async def call_together(self, *calls):
        """Order each `(tool, arguments)` in one turn, and return the results as the model is shown them."""
        ids = self.model.order(calls)
        assert await self.next_turn(), "the program ended in the middle of a call"
        return [self.turn.results[id] for id in ids]

    async def call(self, tool, **arguments):
        return (await self.call_together((tool, arguments)))[0]

    async def values(self, *tools):
        """Call these tools without arguments, each in a turn of its own, and return the server's answers."""
        return [value(await self.call(tool)) for tool in tools]

    async def think(self):
        """Pause as a real model does. The bridge takes calls for parts of one turn until a second passes with none."""
        await asyncio.sleep(2)

    async def next_client(self):
        """End the work of the script's client, and wait until the next one asks the model."""
        self.model.order([])
        assert await self.next_turn(), "the script ended after one client"

    async def finish(self, expected=None):
        """Let the program end by itself. It must have reported no error, except those that match `expected`."""
        self.model.order([])
        assert await self.next_turn() is None
        assert [line for line in self.errors() if not (expected and re.search(expected, line))] == []
        assert self.process.returncode == 0

    async def reports(self, phrase):
        """Whether the program reports this error before it ends. Coding agents go on connecting during a turn."""
        deadline = time.monotonic() + CONNECTING_SECONDS
        while True:
            over = self.process.returncode is not None or time.monotonic() > deadline
            if any(phrase in line for line in self.errors()):
                return True
            if over:
                return False
            await asyncio.sleep(0.1)  # Nothing signals that a log file has grown.

    async def kill(self):
        if self.process:
            with suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)
            await self.process.wait()

    @property
    def output(self):
        return self.log.read_text(errors="replace")

    def errors(self):
        return self.trouble_in(self.output.splitlines())

    def trouble_in(self, lines):
        alarming = filter(self.error_line.search, lines)
        return [line for line in alarming if not any(phrase in line for phrase in self.harmless)]


class ClaudeCode(Program):
    model_class = models.Anthropic
    # How it ends a command that is still there a moment after the first signal, as any may be on a busy machine.
    harmless = ("SIGINT failed, sending SIGTERM", "SIGTERM failed, sending SIGKILL")

    def prepare(self, model_url):
        self.env |= {
            "ANTHROPIC_API_KEY": "dummy",
            "ANTHROPIC_BASE_URL": model_url,
            "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
            "DISABLE_AUTOUPDATER": "1",
            "ENABLE_TOOL_SEARCH": "false",
        }
        if self.timeout:
            self.env["MCP_TOOL_TIMEOUT"] = str(self.timeout * 1000)
        servers = {"old": self.command or {"type": self.transport, "url": self.url, "headers": self.headers}}
        write(self.home / ".claude.json", json.dumps({"mcpServers": servers}))
        if self.answer:
            reply = {"hookEventName": "Elicitation", "action": "accept", "content": self.answer}
            hook = {"type": "command", "command": shlex.join(["echo", json.dumps({"hookSpecificOutput": reply})])}
            write(self.home / ".claude/settings.json", json.dumps({"hooks": {"Elicitation": [{"hooks": [hook]}]}}))
        return [node_program("claude"), "-p", "go", "--allowedTools", "mcp__old"]

    def mcp_log(self):
        files = Path(self.env["XDG_CACHE_HOME"]).glob("claude-cli-nodejs/*/mcp-logs-old/*.jsonl")
        return [json.loads(line) for file in files for line in file.read_text().splitlines()]

    def errors(self):
        log = self.mcp_log()
        assert log or self.process.returncode is None, "Claude Code keeps its MCP log somewhere else"
        # It logs most of a transport's trouble at the debug level.
        debug = [each.get("debug", "") for each in log]
        return [*super().errors(), *(each["error"] for each in log if "error" in each), *self.trouble_in(debug)]


class Codex(Program):
    model_class, speaks_sse, flags = models.NamespacedOpenAI, False, ()
    harmless = ("ask a human for approval", "bubblewrap", "Model metadata for", "could not create PATH aliases")

    def prepare(self, model_url):
        self.env |= {"SCRIPTED_KEY": "dummy", "RUST_LOG": "error,rmcp=warn,codex_rmcp_client=warn,codex_mcp=warn"}
        server = self.command or {"url": self.url, "http_headers": self.headers}
        server["default_tools_approval_mode"] = "approve"
        if self.command:
            server["required"] = True  # Else a busy machine may start the command too late for the first turn.
        if self.timeout:
            server["tool_timeout_sec"] = self.timeout
        provider = {
            "name": "scripted",
            "base_url": model_url + "/v1",
            "wire_api": "responses",
            "env_key": "SCRIPTED_KEY",
        }
        config = {
            "model": "scripted",
            "model_provider": "scripted",
            "model_providers": {"scripted": provider},
            "mcp_servers": {"old": server},
            # Without a network, these hold up each exit for seconds.
            "analytics": {"enabled": False},
            "features": {"plugins": False},
        }
        write(self.home / ".codex/config.toml", tomli_w.dumps(config))
        codex = [node_program("codex"), *self.flags]
        if self.answer:
            return [sys.executable, SCRIPTS / "codex_editor.py", json.dumps(self.answer), *codex, "app-server"]
        return [*codex, "exec", "--skip-git-repo-check", "go"]


class Codex2026(Codex):
    flags = ("--enable", "mcp_2026_07_28")
    harmless = (*Codex.harmless, "Under-development features enabled")


class GeminiCli(Program):
    model_class, answers_questions = models.Google, False
    harmless = ("256-color support",)

    def prepare(self, model_url):
        self.env |= {"GEMINI_API_KEY": "dummy", "GOOGLE_GEMINI_BASE_URL": model_url}
        server = {"type": self.transport, "url": self.url, "headers": self.headers, "trust": True}
        if self.timeout:
            server["timeout"] = self.timeout * 1000
        settings = {
            "mcpServers": {"old": server},
            "security": {"auth": {"selectedType": "gemini-api-key"}},
            "privacy": {"usageStatisticsEnabled": False},
        }
        write(self.home / ".gemini/settings.json", json.dumps(settings))
        self.env["GEMINI_CLI_TRUST_WORKSPACE"] = "true"
        # With a model named, it does not first ask another model which one to use.
        return [node_program("gemini"), "--model", "gemini-2.5-flash", "--prompt", "go"]


class CopilotCli(Program):
    model_class, answers_questions = models.OpenAIChat, False

    def prepare(self, model_url):
        server = {"type": self.transport, "url": self.url, "headers": self.headers, "tools": ["*"]}
        if self.timeout:
            server["timeout"] = self.timeout * 1000
        write(self.home / ".copilot/mcp-config.json", json.dumps({"mcpServers": {"old": server}}))
        return self.with_model(model_url)

    def with_model(self, model_url):
        self.env |= {
            "COPILOT_OFFLINE": "true",
            "COPILOT_AUTO_UPDATE": "false",
            "COPILOT_PROVIDER_BASE_URL": model_url + "/v1",
            "COPILOT_MODEL": "scripted",
        }
        return [node_program("copilot"), "-p", "go", "--allow-all-tools", "--disable-builtin-mcps"]

    async def kill(self):
        await super().kill()
        # It unpacks over 200 MB there, and pytest keeps the folders of its last runs.
        shutil.rmtree(self.env["XDG_CACHE_HOME"], ignore_errors=True)


class Vercel(Program):
    def prepare(self, model_url):
        return [*node_script("vercel.mjs", "@ai-sdk/mcp"), self.as_json(model_url)]


class LangChainJs(Program):
    def prepare(self, model_url):
        return [*node_script("langchain.mjs", "@langchain/mcp-adapters"), self.as_json(model_url)]


class TypeScript(Program):
    name, revision = "quarterly-report", "auto"

    def prepare(self, model_url):
        script = node_script("typescript.mjs", "@modelcontextprotocol/client")
        return [*script, self.as_json(model_url), self.name, self.revision]


class IdleTypeScript(TypeScript):
    """It connects, and does not even list the tools."""

    def prepare(self, model_url):
        return [*super().prepare(model_url), "--only-connect"]


class PinnedTypeScript(TypeScript):
    name, revision, speaks_sse, pinned = "night-shift", "2026-07-28", False, True


class OpenAIAgents(Program):
    model_class, answers_questions = models.OpenAI, False

    def prepare(self, model_url):
        self.env |= {
            "OPENAI_API_KEY": "dummy",
            "OPENAI_BASE_URL": model_url + "/v1",
            "OPENAI_AGENTS_DISABLE_TRACING": "1",
        }
        return [*self.script(), self.as_json(model_url)]

    def script(self):
        return [clients_python(), SCRIPTS / "openai_agent.py"]


class OpenAIAgentsJs(OpenAIAgents):
    def script(self):
        return node_script("openai_agent.mjs", "@openai/agents")


class FastMcp(Program):
    def prepare(self, model_url):
        return [clients_python(), SCRIPTS / "python_client.py", self.as_json(model_url), "fastmcp"]


class PythonSdk(Program):
    revision = "auto"

    def prepare(self, model_url):
        return [clients_python(), SCRIPTS / "python_client.py", self.as_json(model_url), "mcp", self.revision]


class PinnedPython(PythonSdk):
    revision, speaks_sse, pinned = "2026-07-28", False, True


class GoSdk(Program):
    library = "go-sdk"

    def prepare(self, model_url):
        return [installed(ROOT / ".peers/go-clients/client"), self.library, self.as_json(model_url)]


class McpGo(GoSdk):
    library = "mcp-go"
    # It says the first of the empty event that begins a resumable stream, and the second if a call's result
    # overtakes the 202 for its own answer to a question.
    harmless = ('of JSON input" message_len=0', 'context canceled"')


class Rmcp(Program):
    speaks_sse = False

    def prepare(self, model_url):
        return [installed(ROOT / ".peers/rust-client/debug/rust-client"), self.as_json(model_url)]
