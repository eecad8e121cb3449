"""The faults, and the order in which they come."""

import asyncio
import sqlite3
from collections import Counter
from contextlib import closing

FAULT_SECONDS = 1
# A worker writes what it has kept within a second of there being room.
_CATCHING_UP_SECONDS = 1.5
# Calls under a budget are refused until it has been counted again.
_RECOUNTING_SECONDS = 3


class Mischief:
    def __init__(self, draw, servers, program, disk, stores):
        """`stores` has, by name, things with `stop` and `start`."""
        self._draw, self._servers, self._program = draw, servers, program
        self._disk, self._stores = disk, stores
        self.done = Counter()
        self.kills = 0
        # Whether a kill is coming, or has just come, while results cannot be written.
        self.is_past_saving = False

    def plan(self, kills):
        """Functions to await in turn. Every kind comes once, then as many as make up `kills`."""
        outages = [self.lock_database, *map(self._outage, self._stores)]
        rare = [self.kill_server, self.kill_main, self.kill_program, self.kill_on_full_disk]
        rare += outages
        faults = []
        while len(faults) < kills:
            faults += [*rare, *[self.kill_worker] * 5]
        faults = faults[: max(kills, len(rare) + 1)]
        faults += [self.fill_disk] * (kills // 15)
        self._draw.shuffle(faults)
        return faults

    def _note(self, what, is_kill=False):
        self.done[what] += 1
        self.kills += is_kill

    async def kill_worker(self, server=None):
        await (server or self._draw.choice(self._servers)).kill_worker(self._draw)
        self._note("kill -9 of a worker", is_kill=True)

    async def kill_server(self):
        server = self._draw.choice(self._servers)
        server.kill()
        self._note("kill -9 of a whole server", is_kill=True)
        await server.start()

    async def kill_main(self):
        server = self._draw.choice(self._servers)
        server.kill(spare_workers=True)
        self._note("kill -9 of a main process", is_kill=True)
        await server.start()

    async def kill_program(self):
        await self._program.kill()
        self._note("kill -9 of the tracked program", is_kill=True)
        await self._program.start()

    async def fill_disk(self, with_kill=False):
        server = self._servers[0]
        with self._disk.full(server.home) as fill:
            for step in range(10):
                fill()
                await asyncio.sleep(FAULT_SECONDS / 10)
                if with_kill and step == 3:
                    await self.kill_worker(server)
                    await asyncio.sleep(FAULT_SECONDS / 10)
        self._note("full disk")
        await asyncio.sleep(_CATCHING_UP_SECONDS)

    async def kill_on_full_disk(self):
        self.is_past_saving = True
        await self.fill_disk(with_kill=True)
        self.is_past_saving = False

    async def lock_database(self):
        # Beside ClickHouse, a small database holds how far each journal has been stored.
        path = self._servers[0].home.folder / ("clickhouse.db" if self._stores else "ledger.db")
        assert path.exists()
        with closing(sqlite3.connect(path, timeout=60, check_same_thread=False)) as database:
            await asyncio.to_thread(database.execute, "BEGIN EXCLUSIVE")
            await self._kill_meanwhile()
        self._note("locked database")

    def _outage(self, name):
        async def outage():
            await asyncio.to_thread(self._stores[name].stop)
            await self._kill_meanwhile()
            await asyncio.to_thread(self._stores[name].start)
            self._note(f"{name} stopped")
            await asyncio.sleep(_RECOUNTING_SECONDS)

        return outage

    async def _kill_meanwhile(self):
        await asyncio.sleep(FAULT_SECONDS / 2)
        await self.kill_worker()
        await asyncio.sleep(FAULT_SECONDS / 2)
