"""A bridge that lends asks Windows whose each socket is. Wine has one user, so there is no other to refuse."""

import subprocess
from pathlib import Path

from tests.support.client import Client, Modern, open_old
from tests.windows.test_commands import CHILD


async def test_its_own_user_may_run_its_command(bridge, http):
    Path("server.cmd").write_text(f"@{subprocess.list2cmdline(CHILD)} %*\n")
    process = bridge("--", "./server.cmd", "word")
    client = await Client(http, process.url).initialize()
    assert (await client.result("about"))["arguments"] == ["word"]
    assert (await http.get(process.base + "/sessions")).status == 200


async def test_its_own_user_may_use_its_key(old, bridge, http):
    process = bridge(old.url, "--upstream-header", "X-Key: the owner's")
    for client in await Client(http, process.url).initialize(), Modern(http, process.url, discovers=True):
        assert (await client.result("count"))["count"] == 1
    await open_old(http, process.base)
    assert {post.headers["X-Key"] for post in old.posts} == {"the owner's"}
