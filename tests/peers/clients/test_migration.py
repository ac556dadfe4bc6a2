"""Real clients in one home folder, moved by `migrate --write` and served by plain `mcp-sse-bridge`."""

import json
import re
import subprocess
import tomllib
import urllib.request
from pathlib import Path

import pytest
from aiohttp.test_utils import TestServer

from tests.peers.clients import models
from tests.peers.clients.programs import (
    HERE,
    PATIENCE,
    Codex,
    CopilotCli,
    Program,
    clean_environment,
    installed,
    node_program,
    write,
)
from tests.support.processes import COMMAND, ROOT, free_port, peer_python

pytestmark = pytest.mark.clients

QUIET = {
    "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
    "DISABLE_AUTOUPDATER": "1",
    "GEMINI_API_KEY": "dummy",
    "GEMINI_CLI_TRUST_WORKSPACE": "true",
    "OPENCODE_DISABLE_MODELS_FETCH": "1",
    "OPENCODE_DISABLE_AUTOUPDATE": "1",
    "QWEN_USAGE_STATISTICS_ENABLED": "false",
    "KILO_DISABLE_MODELS_FETCH": "1",
    "KILO_DISABLE_AUTOUPDATE": "1",
    "KILO_TELEMETRY_LEVEL": "off",
    "CRUSH_DISABLE_METRICS": "1",
    "CRUSH_DISABLE_PROVIDER_AUTO_UPDATE": "1",
    "CLINE_NO_AUTO_UPDATE": "1",
    "CLINE_TELEMETRY_DISABLED": "1",
}
WRAPPED = '[mcp_servers.old]\ncommand = "npx"\nargs = ["-y", "mcp-remote", "%s"]\n'


class MovedCodex(Codex):
    def prepare(self, model_url):
        self.env["SCRIPTED_KEY"] = "dummy"
        provider = f'{{name="scripted",base_url="{model_url}/v1",wire_api="responses",env_key="SCRIPTED_KEY"}}'
        settings = ["model=scripted", "model_provider=scripted", f"model_providers.scripted={provider}"]
        settings += "analytics.enabled=false", "features.plugins=false"
        settings += "mcp_servers.old.default_tools_approval_mode=approve", "mcp_servers.old.required=true"
        return [
            node_program("codex"),
            *(f"--config={each}" for each in settings),
            "exec",
            "--skip-git-repo-check",
            "go",
        ]


class MovedCopilot(CopilotCli):
    def prepare(self, model_url):
        return self.with_model(model_url)


class MovedQwen(Program):
    model_class = models.QwenChat

    def prepare(self, model_url):
        self.env |= {"OPENAI_API_KEY": "dummy", "OPENAI_BASE_URL": model_url + "/v1"}
        # Without tool_search, it offers the server's tools at once.
        flags = ["--auth-type=openai", "--model=scripted", "--yolo", "--exclude-tools=tool_search"]
        return [node_program("qwen"), *flags, "--prompt", "go"]


class MovedCrush(Program):
    model_class = models.CrushChat

    def prepare(self, model_url):
        model = {"id": "scripted", "name": "scripted", "context_window": 200_000, "default_max_tokens": 1000}
        provider = {"type": "openai-compat", "base_url": model_url + "/v1", "api_key": "dummy", "models": [model]}
        chosen = {size: {"provider": "scripted", "model": "scripted"} for size in ("large", "small")}
        write(self.project / "crush.json", json.dumps({"providers": {"scripted": provider}, "models": chosen}))
        return [installed(ROOT / ".peers/crush/bin/crush"), "run", "--quiet", "go"]


class MovedCline(Program):
    model_class = models.ClineChat

    def prepare(self, model_url):
        self.env["CLINE_SESSION_BACKEND_MODE"] = "local"  # Else it starts a daemon, which outlives the test.
        cline = installed(HERE / "node_modules/cline/bin/cline")  # Two packages claim the link in .bin.
        provider = ["--provider", "openai-compatible", "--apikey", "dummy", "--modelid", "scripted"]
        run(self.env, self.project, cline, "auth", *provider, "--baseurl", model_url + "/v1")
        return [cline, "--act", "--auto-approve", "true", "go on"]


# Each client, and the name that it gives a server. A program's name stands for its `mcp list`, which connects.
# The others call a tool. Their models are set outside the files that `migrate` edits.
FIRST_FOUR = {
    "claude": "claude-code",
    MovedCodex: "codex-mcp-client",
    "gemini": "mcp-test-client",
    "opencode": "opencode",
}
ALL_NINE = FIRST_FOUR | {
    MovedCopilot: "copilot-cli",
    MovedQwen: "qwen-cli-mcp-client-old",
    MovedCrush: "crush",
    "kilo": "kilo",
    MovedCline: "@cline/core",
}


def run(env, folder, *command):
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    done = subprocess.run(command, env=env, cwd=folder, text=True, timeout=PATIENCE, **streams)
    assert done.returncode == 0, done.stdout
    return done.stdout


class User:
    """One home folder and one project, which all clients share."""

    def __init__(self, folder):
        self.folder, self.env, self.project = folder, clean_environment(folder) | QUIET, folder / "project"
        self.home, self.config = Path(self.env["HOME"]), Path(self.env["XDG_CONFIG_HOME"])
        self.project.mkdir()
        self.runs = 0

    def migrate(self, flag):
        return run(self.env, self.project, COMMAND, "migrate", flag)

    async def connect(self, client, url):
        """Run a client on the files as they are. If it shows its server's URL, that must be `url`."""
        if isinstance(client, str):
            listed = run(self.env, self.project, node_program(client), "mcp", "list")
            assert url in listed
            assert re.search(r"(?i)(?<!dis)(?<!not )connected", listed), listed
            return
        self.runs += 1
        agent = client(self.folder / f"run-{self.runs}", url, project=self.project)
        agent.env = dict(self.env)
        async with TestServer(agent.model.app) as model:
            try:
                await agent.start(f"http://127.0.0.1:{model.port}")
                assert await agent.next_turn(), agent.output
                assert "add" in agent.turn.tools, agent.output
                assert "<42>" in await agent.call("add", a=20, b=22)
            finally:
                await agent.kill()


def first_four_files(user, url):
    """The text and the mode of each file."""
    sse = json.dumps({"mcpServers": {"old": {"type": "sse", "url": url}}}, indent=2)
    opencode = {"$schema": "https://opencode.ai/config.json", "mcp": {"old": {"type": "remote", "url": url}}}
    return {
        user.home / ".claude.json": (sse, 0o600),
        user.home / ".codex/config.toml": ("# Mine.\n" + WRAPPED % url, 0o600),
        user.home / ".gemini/settings.json": ("// Mine.\n" + sse, 0o644),
        user.config / "opencode/opencode.jsonc": ("// Mine.\n" + json.dumps(opencode), 0o664),
    }


def other_five_files(user, url):
    sse = {"type": "sse", "url": url}
    contents = {
        user.home / ".copilot/mcp-config.json": {"mcpServers": {"old": sse | {"tools": ["*"]}}},
        user.home / ".qwen/settings.json": {"mcpServers": {"old": {"url": url}}},
        user.config / "crush/crush.json": {"mcp": {"old": sse}},
        user.config / "kilo/kilo.json": {"mcp": {"old": {"type": "remote", "url": url}}},
        user.home / ".cline/data/settings/cline_mcp_settings.json": {"mcpServers": {"old": sse}},
    }
    return {path: (json.dumps(content, indent=2), 0o600) for path, content in contents.items()}


def create(files):
    for path, (text, mode) in files.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        path.chmod(mode)


def port_chosen_for(user):
    return tomllib.loads((user.config / "mcp-sse-bridge/bridge.toml").read_text())["port"]


def sessions(bridge):
    with urllib.request.urlopen(bridge.base + "/sessions") as response:
        return json.load(response)


def connected(bridge):
    return {each["client"] for each in sessions(bridge)["clients"] if each["connected"]}


async def test_two_commands_move_four_clients_and_undo_brings_them_back(tmp_path, spawn):
    port, user = free_port(), User(tmp_path / "user")
    url = spawn(peer_python("1.30.0"), HERE / "server.py", port, port=port).base + "/sse"
    texts, claude = first_four_files(user, url), user.home / ".claude.json"
    create(texts)

    def files():
        return {path: (path.read_text(), path.stat().st_mode & 0o777) for path in texts}

    assert "Moved 4 entries" in user.migrate("--write")
    user.migrate("--undo")
    assert files() == texts

    user.migrate("--write")
    bridge = spawn(COMMAND, port=port_chosen_for(user), env=user.env, cwd=user.project)
    for client in FIRST_FOUR:
        await user.connect(client, f"{bridge.base}/old/mcp")
    assert connected(bridge) == set(FIRST_FOUR.values())
    assert sessions(bridge)["oldClients"] == []

    used = json.loads(claude.read_text())
    assert len(used) > 1, "Claude Code no longer writes to its file, so this shows nothing"
    user.migrate("--undo")
    after = files()
    text, mode = after.pop(claude)
    assert (json.loads(text), mode) == (used | json.loads(texts[claude][0]), 0o600)
    assert after == {path: texts[path] for path in after}


@pytest.mark.timeout(600)
async def test_nine_clients_go_through_the_bridge_and_then_straight_to_the_upgraded_server(tmp_path, spawn):
    port, user = free_port(), User(tmp_path / "user")
    old = spawn(peer_python("1.30.0"), HERE / "server.py", port, port=port)
    create(first_four_files(user, old.base + "/sse") | other_five_files(user, old.base + "/sse"))

    assert "Moved 9 entries" in user.migrate("--write")
    bridge = spawn(COMMAND, port=port_chosen_for(user), env=user.env, cwd=user.project)
    for client in ALL_NINE:
        await user.connect(client, f"{bridge.base}/old/mcp")
    assert connected(bridge) == set(ALL_NINE.values())
    assert sessions(bridge)["oldClients"] == []

    old.kill()
    upgraded = spawn(peer_python("1.30.0"), HERE / "server.py", port, "upgraded", port=port)
    assert "Finished 9 entries." in user.migrate("--finish")
    bridge.stop()
    for client in ALL_NINE:
        await user.connect(client, f"{upgraded.base}/mcp")
    assert set(re.findall("Greeted (.*)", upgraded.output)) >= set(ALL_NINE.values())
