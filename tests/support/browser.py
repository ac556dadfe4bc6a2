"""A headless browser that can reach only this machine."""

from contextlib import asynccontextmanager

from playwright.async_api import async_playwright, expect
from yarl import URL

from tests.support.processes import program

_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-proxy-server",
    "--host-resolver-rules=MAP *.test 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1, EXCLUDE localhost",
]

expect.set_options(timeout=20_000)  # the status page takes up to seven seconds to give up on a silent bridge


@asynccontextmanager
async def chromium():
    """A Playwright browser with an empty profile. Every name under `.test` is 127.0.0.1 to it."""
    executable = program("chromium")
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=executable, headless=True, args=_FLAGS)
        try:
            yield browser
        finally:
            await browser.close()


@asynccontextmanager
async def tab(url, width=1100, **options):
    """A page that is open at `url`. It must not throw, break its own policy, or load from another origin."""
    async with chromium() as browser:
        page = await browser.new_page(viewport={"width": width, "height": 800}, **options)
        complaints, origins = [], set()
        page.on("pageerror", lambda error: complaints.append(error.stack))
        page.on("console", lambda line: "Content Security Policy" in line.text and complaints.append(line.text))
        page.on("request", lambda request: origins.add(URL(request.url).origin()))
        await page.goto(url)
        try:
            yield page
        finally:
            assert complaints == []
        assert origins == {URL(url).origin()}


async def log_in(page, token):
    """Gives the status page an admin token."""
    await page.get_by_label("Admin token").fill(token)
    await page.keyboard.press("Enter")
