import json

import pytest
from playwright.async_api import expect

from tests.support.browser import chromium
from tests.support.client import hello, open_old

HOSTILE = '<img src=x onerror="document.title=1">' + "w" * 60


@pytest.mark.parametrize(("scheme", "width", "colour"), [("light", 1100, "245, 246, 248"), ("dark", 360, "18, 21, 26")])
async def test_the_page_shows_who_is_where(embed, http, scheme, width, colour):
    bridge = await embed()
    await (await bridge.session(name="moved")).result("count")
    _stream, unmoved = await open_old(http, bridge.base)
    await unmoved.post(hello(name=HOSTILE))
    async with chromium() as browser:
        options = {"color_scheme": scheme, "viewport": {"width": width, "height": 800}}
        page, requested = await browser.new_page(**options, permissions=["clipboard-read", "clipboard-write"]), []
        page.on("request", lambda request: requested.append(request.url))
        await page.goto(bridge.base)
        await expect(page.locator("#old tbody td").first).to_have_text(HOSTILE)
        await expect(page.locator("#old")).not_to_contain_text("moved")
        await expect(page.locator("#sessions tbody tr")).to_have_count(2)
        await expect(page.locator(".state")).to_have_text("● reachable")
        await expect(page.locator("span.calls")).to_have_text("1 call")
        await expect(page.locator("body")).to_have_css("background-color", f"rgb({colour})")
        assert (await page.locator("img").count(), await page.title()) == (0, "mcp-sse-bridge")
        assert await page.evaluate("document.documentElement.scrollWidth") <= width
        await page.get_by_label("Copy the client entry").click()
        copied = json.loads(await page.evaluate("navigator.clipboard.readText()"))
        assert copied == {"mcpServers": {"default": {"type": "http", "url": bridge.url}}}
        assert all(url.startswith(bridge.base) for url in requested)


async def test_the_page_asks_for_the_admin_token(embed):
    bridge = await embed(admin_token="right", public_url="https://bridge.example")
    async with chromium() as browser:
        page = await browser.new_page()
        await page.goto(bridge.base)
        for token, selector, text in [
            ("wrong", "#problem", "refused"),
            ("right", ".url", "https://bridge.example/mcp"),
        ]:
            await page.get_by_label("--admin-token").fill(token)
            await page.keyboard.press("Enter")
            await expect(page.locator(selector)).to_contain_text(text)
        await expect(page.locator("#login")).to_be_hidden()
