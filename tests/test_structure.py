"""Imports point one way, and the manual keeps in step with the code."""

import ast
import re

import pytest

from bridge.commands.flags import default_text
from bridge.commands.sources import FIELDS, SHORTHANDS
from bridge.errors import REASONS
from tests.support.processes import ROOT

VOCABULARY = ["errors", "limits", "logs", "settings", "tasks"]
LAYERS = [
    VOCABULARY,
    ["wire"],
    ["upstream"],
    ["sessions"],
    ["front", "ops"],
    ["app"],
    ["commands", "__init__"],
    ["__main__"],
]
RANK = {name: rank for rank, names in enumerate(LAYERS) for name in names}
SOURCES = {path: path.read_text(encoding="utf-8") for path in sorted((ROOT / "bridge").rglob("*.py"))}
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def imports(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_imports_point_one_way():
    wrong = []
    for path, source in SOURCES.items():
        layer = path.relative_to(ROOT / "bridge").parts[0].removesuffix(".py")
        for package, other, *_ in (f"{name}.".split(".") for name in imports(source)):
            if package == "bridge" and other not in (layer, *VOCABULARY) and RANK[other] >= RANK[layer]:
                wrong.append(f"{path.name} in {layer} imports {other}")
            if layer == "wire" and package in ("asyncio", "aiohttp", "socket"):
                wrong.append(f"{path.name} in wire imports {package}")
    assert wrong == []


def test_every_reason_is_used_and_explained():
    manual = (ROOT / "docs/troubleshooting.md").read_text(encoding="utf-8")
    rows = re.findall(r"(?m)^\| `(\w+)` \| (\d+) \| (-\d+) \|", manual)
    assert {name: (int(status), int(code)) for name, status, code in rows} == REASONS
    code = "".join(source for path, source in SOURCES.items() if path.name != "errors.py")
    assert [name for name in REASONS if f'"{name}"' not in code] == []
    assert set(re.findall(r'[fF]ailure\(\s*"(\w+)"', code)) <= REASONS.keys()


def test_every_setting_is_documented_with_its_default():
    manual = (ROOT / "docs/configuration.md").read_text(encoding="utf-8")
    rows = re.findall(r"(?m)^\| `--(?:no-)?([\w-]+)[^`]*`( †)? \| ?([^|]*?) ?\|", manual)
    documented = {flag.replace("-", "_"): (bool(dagger), default.strip("`")) for flag, dagger, default in rows}
    settings = {name: (each.metadata["own"], default_text(each)) for name, each in FIELDS.items() if name != "url"}
    assert documented == {**settings, **dict.fromkeys(SHORTHANDS, (True, ""))}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []
