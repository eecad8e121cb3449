import io
import json

import pytest

from tokenbook.render.machine import print_csv, print_json, print_json_lines

# A terminal's CSI, a right-to-left override and an isolate, among text that is only foreign.
TAG = "회의\x9b2J\u202egpj\u2066\x1b[0m\\"
STEERING = set("\x1b\x9b\u202e\u2066")


@pytest.mark.parametrize("show", [print_json, lambda document: print_json_lines([document])])
def test_json_keeps_its_value_and_steers_no_terminal(capsys, show):
    show({TAG: TAG})
    printed = capsys.readouterr().out
    assert json.loads(printed) == {TAG: TAG}
    assert "회의" in printed and not STEERING & set(printed)


def test_csv_is_spelled_out_for_a_terminal_alone():
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    file, terminal = io.StringIO(), Terminal()
    for each in (file, terminal):
        print_csv(["feature"], [{"feature": TAG}], each)
    assert file.getvalue() == f"feature\n{TAG}\n"
    assert terminal.getvalue() == "feature\n회의\\u009b2J\\u202egpj\\u2066\\u001b[0m\\\n"
