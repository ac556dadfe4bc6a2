"""The aiohttp client: carries out the core's orders towards an old server, and reports what happened."""
