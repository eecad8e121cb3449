"""Times JSON queries from stdin in DuckDB's environment: `duckdb_scan.py DATABASE ROWS.csv`."""

import json
import sys
import time
from pathlib import Path

import duckdb

database, rows = sys.argv[1:]
job = json.load(sys.stdin)
connection = duckdb.connect(database, config={"autoinstall_known_extensions": False})
if Path(rows).exists():
    read = f"read_csv(?, header = false, columns = {job['columns']})"
    connection.execute(f"CREATE OR REPLACE TABLE calls AS FROM {read}", [rows])
    connection.execute("CHECKPOINT")
answers = {}
for name, sql in job["queries"].items():
    times = []
    for _ in range(job["rounds"]):
        began = time.perf_counter(), time.process_time()
        found = connection.execute(sql).fetchall()
        times.append((time.perf_counter() - began[0], time.process_time() - began[1]))
    answers[name] = {"rows": found, "times": times}
json.dump(answers, sys.stdout, default=str)
