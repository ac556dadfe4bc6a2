"""The `home` fixture, for any folder or file whose tests run `migrate`."""

import os

import pytest

_CLIENTS = ("CLAUDE_", "CLINE_", "CODEX_", "COPILOT_", "CRUSH_", "GEMINI_", "KILO_", "OPENCODE_", "QWEN_")
_PREFIXES = ("MCPBRIDGE_", "XDG_", "API_ACCESS", "GIT_", *_CLIENTS)


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    """An empty home folder, with a project in it as the current folder."""
    for name in list(os.environ):
        if name.startswith(_PREFIXES) or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    (tmp_path / "home/project").mkdir(parents=True)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    if os.name == "nt":
        for name, folder in (("USERPROFILE", ""), ("APPDATA", "AppData/Roaming"), ("LOCALAPPDATA", "AppData/Local")):
            monkeypatch.setenv(name, str(tmp_path / "home" / folder))
    monkeypatch.chdir(tmp_path / "home/project")
    return tmp_path / "home"
