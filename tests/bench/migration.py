"""How long `migrate` takes for a large ~/.claude.json, from its start to its exit."""

import asyncio
import json
import subprocess
import time

from tests.support.processes import COMMAND

MB = 10**6
COMMANDS = {"plan": [], "write": ["--write"], "undo": ["--undo"]}


def configuration(megabytes, url):
    """Projects with a history of prompts, as Claude Code keeps them."""
    prompt = {"display": 'Why does "a // b" fail in src/café.py, and what should it be? ' * 2, "pastedContents": {}}
    project = {"allowedTools": [], "history": [prompt] * 50, "mcpServers": {}, "lastCost": 0.25}
    count = megabytes * MB // len(json.dumps({"": {"": project}}, indent=2, ensure_ascii=False))
    projects = {f"/code/{number}": project for number in range(count)}
    servers = {"old": {"type": "sse", "url": url}}
    return json.dumps({"projects": projects, "mcpServers": servers}, indent=2, ensure_ascii=False)


def seconds(home, flags):
    started = time.monotonic()
    env = {"HOME": str(home)}
    subprocess.run([COMMAND, "migrate", *flags], env=env, cwd=home, check=True, capture_output=True)
    return time.monotonic() - started


async def migration(lab):
    """Seconds by size, form and command: the best of three, but the largest size runs once."""
    url, home, results = lab.server().url, lab.folder / "home", {}
    home.mkdir()
    for megabytes in (1, 10, 100):
        plain = configuration(megabytes, url)
        for form, text in {
            "plain": plain,
            "with comments": plain.replace('"lastCost": 0.25', '"lastCost": 0.25, // $'),
        }.items():
            (home / ".claude.json").write_text(text, encoding="utf-8")
            rounds = []
            for _ in range(3 if megabytes < 100 else 1):
                rounds.append({name: await asyncio.to_thread(seconds, home, flags) for name, flags in COMMANDS.items()})
            results[f"{megabytes} MB, {form}"] = {name: min(each[name] for each in rounds) for name in COMMANDS}
    return results
