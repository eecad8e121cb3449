"""One run: load and faults side by side, then the books as the commands show them."""

import asyncio
import json
import random
from itertools import count

import msgspec

from faults import script
from faults.audit import Evidence, Row
from faults.caller import new_session
from faults.mischief import Mischief
from faults.processes import Home, Server, TrackedProgram
from faults.upstream import upstream

CALLERS, TRACKED_CALLERS = 40, 4


def settings_for(upstream_url):
    providers = "".join(
        f'[providers.{name}]\nbase_url = "{upstream_url}/{name}"\n' for name in dict(script.APIS)
    )
    return f"""timezone = "UTC"
{providers}
[[prices]]
provider = "*"
model = "{script.MODEL}"
input = {script.INPUT_RATE / 1000}
cache_read = {script.CACHED_RATE / 1000}
output = {script.OUTPUT_RATE / 1000}

[[budgets]]
name = "each-user"
limit_usd = {script.BUDGET_USD}
period = "total"
per = "user"
where = {{ feature = "budgeted" }}
action = "block"
"""


async def run(folder, disk, python, seed, calls, kills, cluster=None):
    evidence = Evidence()
    async with upstream(seed, evidence.visits) as url, new_session() as session:
        settings = (cluster.settings if cluster else "") + settings_for(url)
        homes = [Home(python, folder / f"home{n}", settings) for n in range(2 if cluster else 1)]
        servers = [Server(home, session) for home in homes]
        program = TrackedProgram(homes[0], seed, url)
        stores = cluster.stores if cluster else {}
        mischief = Mischief(random.Random(seed), servers, program, disk, stores)
        try:
            await asyncio.gather(*(door.start() for door in (*servers, program)))
            await _Load(seed, evidence, mischief).run(servers, program, calls, kills)
            await program.stop()
            await asyncio.gather(*(server.stop() for server in servers))
            await asyncio.gather(*(home.wait_until_quiet() for home in homes))
            await _read_books(homes, evidence)
        finally:
            for home in homes:
                home.kill_all()
    evidence.faults, evidence.kills = mischief.done, mischief.kills
    return evidence


class _Load:
    def __init__(self, seed, evidence, mischief):
        self._seed, self._evidence, self._mischief = seed, evidence, mischief
        self._numbers = count()
        self._is_over = False
        # How many requests should have arrived by the end of the present fault.
        self._due = 0

    async def run(self, servers, program, calls, kills):
        doors = [servers[n % len(servers)] for n in range(CALLERS)] + [program] * TRACKED_CALLERS
        faults = self._mischief.plan(kills)
        async with asyncio.TaskGroup() as callers:
            for door in doors:
                callers.create_task(self._keep_calling(door))
            share = -(-calls // (len(faults) + 1))
            for step, fault in enumerate(faults, 1):
                await self._until_received(max(step * share, len(self._evidence.visits) + 100))
                self._due += share
                await fault()
            await self._until_received(max(calls, len(self._evidence.visits) + 100))
            self._is_over = True

    async def _until_received(self, requests):
        self._due = requests
        while (received := len(self._evidence.visits)) < requests:
            async with asyncio.timeout(60):  # The product has stopped taking calls.
                while len(self._evidence.visits) == received:
                    await asyncio.sleep(0.02)

    async def _keep_calling(self, door):
        evidence = self._evidence
        while not self._is_over:
            outcome = None
            if door.is_up:
                number = next(self._numbers)
                outcome = await door.call(script.call_for(self._seed, number))
                evidence.outcomes[number] = outcome
                if self._mischief.is_past_saving:
                    evidence.past_saving.add(number)
            if outcome in (None, "503") or len(evidence.visits) > self._due:
                await asyncio.sleep(0.1)


async def _read_books(homes, evidence):
    async def output(home, *arguments):
        status, text = await home.command(*arguments)
        if status:
            evidence.complaints.append(f"{arguments[0]}: {text[-500:]} {home.log[-3:]}")
        return text

    # First, as each home's journal is stored by a command of that home.
    await asyncio.gather(*(output(home, "doctor") for home in homes))
    rows, report, budgets = await asyncio.gather(
        output(homes[0], "calls", "--format", "jsonl"),
        output(homes[0], "report", "--format", "json"),
        output(homes[0], "budgets", "--format", "json"),
    )
    evidence.rows = msgspec.json.Decoder(Row).decode_lines(rows)
    evidence.report_total = json.loads(report)["total"]
    (budget,) = json.loads(budgets)["budgets"]
    evidence.complaints += [each for each in budget["allowances"] if each["held_usd"] != "0"]
    for home in homes:
        log = "".join(home.log)
        evidence.complaints += [part[:3000] for part in log.split("Traceback")[1:]]
