"""Somebody who keeps asking for little, and notes what it is like."""

import asyncio
import threading
import time
from contextlib import asynccontextmanager

import uvloop

from tests.bench.load import WrongReplyError

PATIENCE = 30  # seconds for one step


class Bystander:
    """Repeats `step` in a thread of its own, so that the load that the benchmark makes does not count as a wait."""

    def __init__(self, step, pause=0.005):
        self.step, self.pause, self.longest_wait, self.errors = step, pause, 0, 0
        self._began, self._stop = threading.Event(), threading.Event()

    @asynccontextmanager
    async def watching(self):
        thread = threading.Thread(target=lambda: uvloop.run(self._repeat()))
        thread.start()
        try:
            await asyncio.to_thread(self._began.wait, PATIENCE)
            yield self
        finally:
            self._stop.set()
            await asyncio.to_thread(thread.join)

    async def _repeat(self):
        while not self._stop.is_set():
            started = time.perf_counter()
            try:
                await asyncio.wait_for(self.step(), PATIENCE)
            except (WrongReplyError, OSError):
                self.errors += 1
            if self._began.is_set():  # the first step warms the bridge up
                self.longest_wait = max(self.longest_wait, time.perf_counter() - started)
            self._began.set()
            await asyncio.sleep(self.pause)
