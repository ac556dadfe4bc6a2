from datetime import UTC, datetime

from aiohttp import web

from bridge.front.site import Handler, Site


def handler(sites: list[Site]) -> Handler:
    async def health(_: web.Request) -> web.Response:
        return web.json_response(
            {
                "status": "ok",
                "timestamp": datetime.now(UTC).isoformat(),
                "activeClients": sum(len(site.registry.sessions) for site in sites),
                "transport": "streamable-http",
            }
        )

    return health
