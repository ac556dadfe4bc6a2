"""Has the installed release write its Windows service into `frozen/VERSION/`. `make freeze` runs this under Wine.

The files stay as they were written, except that the home folder gets a neutral name.
"""

import json
import os
import subprocess
import sys
import tempfile
import winreg
from importlib.metadata import version
from pathlib import Path

RUN = r"Software\Microsoft\Windows\CurrentVersion\Run"
HOME = r"C:\Users\user"
PROGRAMS = r"C:\an env\Scripts"


def main():
    assert os.environ.get("OWN_WINDOWS"), "it changes the registry, so run it under tests/windows/wine.sh"
    assert str(Path(sys.executable).parent) == PROGRAMS
    home = os.environ["USERPROFILE"] = tempfile.mkdtemp()
    settings = Path(home, ".config/mcp-sse-bridge/bridge.toml")
    settings.parent.mkdir(parents=True)
    settings.write_text('[upstreams.docs]\nurl = "http://127.0.0.1:8000/sse"\n')
    service = [Path(PROGRAMS, "mcp-sse-bridge.exe"), "service"]
    subprocess.run([*service, "install"], check=True, cwd=home)
    definition = Path(home, ".local/state/mcp-sse-bridge/service/service.json").read_bytes().decode()
    with winreg.OpenKey(winreg.HKEY_CURRENT_USER, RUN) as key:
        line = winreg.QueryValueEx(key, "mcp-sse-bridge")[0]
    subprocess.run([*service, "uninstall"], check=True, cwd=home)

    folder = Path(__file__).parents[1] / "frozen" / version("mcp-sse-bridge") / "service/windows"
    folder.mkdir()
    (folder / "service.json").write_bytes(definition.replace(in_json(home), in_json(HOME)).encode())
    (folder / "run-value.txt").write_bytes(line.replace(home, HOME).encode())


def in_json(text):
    return json.dumps(text)[1:-1]


if __name__ == "__main__":
    main()
