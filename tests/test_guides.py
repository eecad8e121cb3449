"""Follows each guide in one shell, and checks that the commands print what the guide shows.

In a guide, a `console` block has commands after `$ ` and then their output. The output may have
more lines than are shown, and `...` stands for any text. A block that follows "Save ... as `FILE`:"
or "Add ... to `FILE`:" is written to that file.
"""

import os
import re
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from tests.support.product import eventually

pytestmark = pytest.mark.system

ROOT = Path(__file__).parents[1]
GUIDES = [
    path for path in sorted(ROOT.glob("docs/guides/*.md")) if "```console" in path.read_text()
]
BLOCK = re.compile(r"(?:(Save|Add)\s[^`]*`([^`]+)`:\n\n)?```(\w+)\n(.*?)```", re.DOTALL)
COMMAND = re.compile(r"^\$ ((?:.*\\\n)*.*)\n((?:(?!\$ ).*\n)*)", re.MULTILINE)
# The commands that listen on a default port, and how to name that port.
PORT_OPTIONS = {
    "$ python examples/fake_provider.py": " 4199",
    "tokenbook serve": " --port 4100 --dashboard-port 4101",
    "$ tokenbook dashboard": " --port 4101",
}


def with_free_ports(text):
    for command, option in PORT_OPTIONS.items():
        text = text.replace(command, command + option)
    with ExitStack() as stack:
        ports = {
            port: stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1]
            for port in ("4100", "4101", "4199", "8000")
        }
    return re.sub(rf"\b({'|'.join(ports)})\b", lambda port: str(ports[port[0]]), text)


def normalized(line):
    """Without what differs from run to run: latencies, and the widths of columns."""
    return re.sub(r"-{2,}|[\d,.]+ m?s\b", "#", " ".join(line.split()))


def first_missing_line(expected, output):
    """The first expected line that is not in the output, after those before it."""
    lines = iter(output.splitlines())
    for line in filter(str.strip, expected.splitlines()):
        pattern = ".*".join(re.escape(normalized(part)) for part in line.split("..."))
        if not any(re.fullmatch(pattern, normalized(printed)) for printed in lines):
            return line
    return None


class Shell:
    def __init__(self, process, logs):
        self.process, self.logs, self.count = process, logs, 0

    def run(self, command):
        """Returns the exit status, and the file that has the command's output."""
        self.count += 1
        log = self.logs / f"{self.count}.txt"
        print(f"{{ {command}\n}} >'{log}' 2>&1 </dev/null; echo $?", file=self.process.stdin)
        self.process.stdin.flush()
        return int(self.process.stdout.readline()), log


@contextmanager
def shell_in(folder):
    (folder / "examples").symlink_to(ROOT / "examples")
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    with subprocess.Popen(
        ["bash"],
        cwd=folder,
        env=os.environ | {"PATH": path, "TMPDIR": str(folder), "TZ": "UTC"},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            yield Shell(process, folder)
        finally:
            os.killpg(process.pid, signal.SIGKILL)


def check_command(shell, command, expected):
    if command.startswith("sleep"):  # The guide waits for a change, and the test polls for it.
        eventually(lambda: not first_missing_line(expected, shell.run(command)[1].read_text()))
    status, log = shell.run(command)
    if command.endswith("&"):
        eventually(lambda: not first_missing_line(expected, log.read_text()))
    output = log.read_text()
    assert first_missing_line(expected, output) is None, f"$ {command}\n{output}"
    assert bool(status) == ("Error" in expected), f"$ {command}\n{output}"


@pytest.mark.parametrize("guide", GUIDES, ids=lambda path: path.stem)
def test_the_commands_print_what_the_guide_shows(guide, tmp_path):
    with shell_in(tmp_path) as shell:
        for verb, file, language, text in BLOCK.findall(with_free_ports(guide.read_text())):
            if file:
                redirect = ">" if verb == "Save" else ">>"
                assert shell.run(f"cat {redirect} \"{file}\" <<'END'\n{text}END")[0] == 0
            elif language == "console":
                for command, expected in COMMAND.findall(text):
                    check_command(shell, command, expected)
        assert shell.count > 5


def test_a_changed_figure_or_order_is_noticed():
    assert first_missing_line("total ... $4\nend", "total  12  $4\n\nend") is None
    assert first_missing_line("total ... $4", "total  12  $45") == "total ... $4"
    assert first_missing_line("b\na", "a\nb") == "a"
