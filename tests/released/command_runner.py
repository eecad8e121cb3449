"""Runs `tokenbook` commands in one process, with the clock set back to the fixtures' time.

Alerts look back a week at most, and stored prompts expire, so the real clock will not do.
The argument is the Unix time to start at. Each line of input is a command, and each line of output
its result, both in JSON.
"""

import contextlib
import io
import json
import os
import sys
import time


def set_clock(unix_time):
    real_time_ns = time.time_ns
    offset_ns = unix_time * 10**9 - real_time_ns()
    time.time_ns = lambda: real_time_ns() + offset_ns
    time.time = lambda: time.time_ns() / 10**9


def run(home, arguments):
    from tokenbook.__main__ import main

    os.environ["TOKENBOOK_HOME"], sys.argv = home, ["tokenbook", *arguments]
    output, status = io.TextIOWrapper(io.BytesIO(), encoding="utf-8"), 0
    with contextlib.redirect_stdout(output):
        try:
            main()
        except SystemExit as ended:
            status = ended.code or 0
    output.seek(0)
    return status, output.read()


if __name__ == "__main__":
    set_clock(int(sys.argv[1]))
    for line in sys.stdin:
        print(json.dumps(run(*json.loads(line))), flush=True)
