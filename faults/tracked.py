"""A user's program under `track()`. It reads call numbers, and prints each call's outcome."""

import asyncio
import sys

import tokenbook
from faults.caller import make_call, new_session, tags_of
from faults.scenario import scripted_call


async def main(seed, upstream_url):
    async def make(number):
        call = scripted_call(seed, number)._replace(is_translated=False)
        with tokenbook.tags(**tags_of(call)):
            print(number, await make_call(session, upstream_url, call, {}), flush=True)

    numbers = asyncio.StreamReader()
    protocol = asyncio.StreamReaderProtocol(numbers)
    await asyncio.get_running_loop().connect_read_pipe(lambda: protocol, sys.stdin)
    async with new_session() as session, asyncio.TaskGroup() as calls:
        print("ready", flush=True)
        async for line in numbers:
            calls.create_task(make(int(line)))


if __name__ == "__main__":
    tokenbook.track()
    asyncio.run(main(int(sys.argv[1]), sys.argv[2]))
