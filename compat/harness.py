"""Runs a client as a user would, and checks tokenbook's rows against the stand-in's log."""

import json
import os
import shutil
import signal
import subprocess
import sys
import textwrap
from collections import Counter
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path

from compat import install
from compat.namespace import KEYS
from compat.stand_in import ANTHROPIC, CHATGPT, GEMINI, OPENAI, PLAN_TOKEN, Request
from tokenbook.budgets.rejections import EXCEEDED

PROGRAMS = Path(__file__).with_name("programs")
TOKENBOOK = [sys.executable, "-m", "tokenbook"]
# These models have an invented price, $2 in and $10 out, so that costs follow from arithmetic.
MODELS = (
    "gpt-4o-mini", "gpt-5.4", "text-embedding-3-small", "claude-sonnet-4-6", "claude-haiku-4-5",
    "gemini-2.5-flash", "claude-opus-5-6", "gpt-6.3-astra", "case-model",
)  # fmt: skip
_CARD = "".join(
    f'[[prices]]\nprovider = "*"\nmodel = "{model}"\ninput = 2\noutput = 10\n' for model in MODELS
)
_KEY_VARIABLES = {
    "OPENAI_API_KEY": OPENAI,
    "ANTHROPIC_API_KEY": ANTHROPIC,
    "GEMINI_API_KEY": GEMINI,
}
_CA_VARIABLES = ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "NODE_EXTRA_CA_CERTS")


@dataclass
class Outcome:
    """What one command printed, what the stand-in was sent, and the rows that were added."""

    status: int
    stdout: str
    stderr: str
    requests: list[Request]
    rows: list[dict]

    @property
    def calls(self):
        return [request for request in self.requests if request.input_tokens is not None]

    def tagged(self, *names):
        """Return each row's values of these tags, oldest row first."""
        rows = sorted(self.rows, key=lambda row: row["id"])
        return [tuple(row.get(name) or row["tags"].get(name) for name in names) for row in rows]

    def destinations(self):
        return Counter((c.method, c.host, c.path, c.key, c.model) for c in self.calls)

    def assert_same_as(self, plain):
        """The program did the same, and sent the same calls and keys to the same hosts."""
        assert plain.status == 0, plain.stdout + plain.stderr
        assert (self.status, self.stdout) == (plain.status, plain.stdout), self.stderr
        assert self.destinations() == plain.destinations()
        self.assert_no_key_strayed()

    def assert_stopped_by_limit(self, rejections=1):
        """The client gave up at its first rejection, and showed the reason."""
        assert self.status != 0
        assert "this job's limit" in self.stdout + self.stderr.partition("\nList them with")[0]
        assert sum(row["rejected"] for row in self.rows) == rejections, self.stderr
        self.assert_exact_rows()

    def assert_no_key_strayed(self):
        keyed = [r for r in self.requests if r.key in KEYS.values() and r.host in KEYS]
        assert [(r.host, r.key) for r in keyed if r.key != KEYS[r.host]] == []

    def assert_exact_rows(self):
        """Each call that the stand-in billed is one row, with its counts and its cost."""
        covered = [call for call in self.calls if call.key == PLAN_TOKEN or call.host == CHATGPT]
        on_plan = [row["response_id"] for row in self.rows if row["billing"] == "subscription"]
        assert Counter(on_plan) == Counter(call.response_id for call in covered)
        fields = "response_id", "model", "input_tokens", "output_tokens"
        expected = Counter(
            (*(getattr(call, name) for name in fields), _cost(call)) for call in self.calls
        )
        found = Counter(
            (*(row[name] for name in fields), _value(row))
            for row in self.rows
            if not row["rejected"]
        )
        assert found == expected, self.stderr


def _value(row):
    amount = row["list_usd" if row["billing"] == "subscription" else "cost_usd"]
    return amount and Decimal(amount)


def _cost(call):
    return Decimal(call.input_tokens * 2 + call.output_tokens * 10) / 1_000_000


class Harness:
    """A scratch home and project, and a clean environment with dummy keys, for one test."""

    def __init__(self, folder, environment_name, stand_in):
        self.stand_in, self.home, self.project = stand_in, folder / "home", folder / "project"
        self.tokenbook_home, installed = folder / "tokenbook", install.folder_of(environment_name)
        for made in (self.home, self.project, self.tokenbook_home, folder / "tmp"):
            made.mkdir()
        (self.tokenbook_home / "tokenbook.toml").write_text(_CARD)
        if install.node_packages(environment_name):
            (self.project / "node_modules").symlink_to(installed / "node_modules")
        self.environment = {
            "PATH": f"{installed}/bin:{installed}/node_modules/.bin:/usr/bin:/bin",
            "HOME": str(self.home),
            "TMPDIR": str(folder / "tmp"),
            "LANG": "C.UTF-8",
            "PYTHONPATH": str(install.ROOT / "src"),
            "TOKENBOOK_HOME": str(self.tokenbook_home),
            **{name: KEYS[host] for name, host in _KEY_VARIABLES.items()},
            **dict.fromkeys(_CA_VARIABLES, str(stand_in.ca_file)),
        }
        self._row_ids = set()

    def write(self, path, content):
        """Write text, or anything else as JSON. A relative path is in the project."""
        file = self.project / path
        file.parent.mkdir(parents=True, exist_ok=True)
        is_text = isinstance(content, str)
        file.write_text(textwrap.dedent(content) if is_text else json.dumps(content))
        return file

    def run(self, *command, **variables):
        """Run a command in the project. A variable that is None is removed."""
        environment = {k: v for k, v in (self.environment | variables).items() if v is not None}
        logged, pipe = len(self.stand_in.log), subprocess.PIPE
        with self._started(command, environment, stdout=pipe, stderr=pipe) as process:
            stdout, stderr = process.communicate(timeout=150)
        requests = self.stand_in.log[logged:]
        return Outcome(process.returncode, stdout, stderr, requests, self._new_rows())

    def under_run(self, *command, options=(), **variables):
        return self.run(*TOKENBOOK, "run", *options, "--", *command, **variables)

    def compare(self, *command, calls=None, **variables):
        """Run a command alone and under `tokenbook run`, and return the checked second outcome."""
        plain = self.run(*command, **variables)
        return self._checked(plain, self.under_run(*command, **variables), calls)

    def copy_program(self, name):
        for file in (name, "common.py", "sdk_calls.py"):
            shutil.copy(PROGRAMS / file, self.project)

    def compare_python(self, name, *arguments, calls, **variables):
        """Run one of `programs/` alone, with `track()` and under `run`. Returns the last two."""
        self.copy_program(name)
        command = "python", name, *arguments
        plain = self.run(*command, **variables)
        assert plain.status == 0, plain.stdout + plain.stderr
        tracked = self._checked(plain, self.run(*command, TRACK="1", **variables), calls)
        under_run = self._checked(plain, self.under_run(*command, **variables), calls)
        assert "tokenbook:" not in tracked.stderr, tracked.stderr
        return tracked, under_run

    def _checked(self, plain, watched, calls):
        watched.assert_same_as(plain)
        assert plain.rows == []
        assert watched.calls if calls is None else len(watched.calls) == calls, watched.stderr
        watched.assert_exact_rows()
        return watched

    @contextmanager
    def serving(self):
        """Run `tokenbook serve` with this ledger, and yield its URL."""
        command = *TOKENBOOK, "serve", "--port", "0", "--no-dashboard"
        with self._started(command, self.environment, stdout=subprocess.PIPE) as process:
            words = process.stdout.readline().split()
            yield next(word for word in words if word.startswith("http")).rstrip(".,")

    @contextmanager
    def _started(self, command, environment, **streams):
        options = {"cwd": self.project, "env": environment, "stdin": subprocess.DEVNULL} | streams
        command = list(map(str, command))
        with subprocess.Popen(command, text=True, start_new_session=True, **options) as process:
            try:
                yield process
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)

    def _new_rows(self):
        if [file.name for file in self.tokenbook_home.iterdir()] == ["tokenbook.toml"]:
            return []
        command = [*TOKENBOOK, "calls", "--format", "jsonl", "--limit", "1000"]
        lines = subprocess.check_output(command, env=self.environment, text=True).splitlines()
        rows = [row for row in map(json.loads, lines) if row["id"] not in self._row_ids]
        self._row_ids.update(row["id"] for row in rows)
        return [row | {"rejected": row["error"] == EXCEEDED} for row in rows]
