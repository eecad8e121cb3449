from decimal import Decimal

import pytest

from tokenbook.config.loading import load_settings
from tokenbook.model.errors import SettingsError

ENTRY = '[[prices]]\nprovider = "openai"\nmodel = "m"\n'


@pytest.mark.parametrize(
    ("text", "key", "fix"),
    [
        ('timezone = "Seoul"', "timezone", "Asia/Seoul"),
        ("timezone = 9", "timezone", 'timezone = "Asia/Seoul"'),
        ('time_zone = "UTC"', "time_zone", "Did you mean 'timezone'"),
        ("timezone = Asia/Seoul", "line 1", "quotes"),
        ('[proxy]\ntimezone = "UTC"', "proxy.timezone", "above the first table"),
        ('[proxy]\nabandoned_streams = "drain"', "proxy.abandoned_streams", '"finish"'),
        ('[providers.opneai]\nbase_url = "http://h"', "providers.opneai", "Did you mean 'openai'"),
        ('[providers.openai]\nbase_url = "h:9000"', "providers.openai", "http://127.0.0.1:9000"),
        (
            '[providers.openai]\nbase_url = "http://h:x"',
            "providers.openai",
            "http://127.0.0.1:9000",
        ),
        ('[providers.openai]\nbaseurl = "http://h"', "providers.openai.baseurl", "'base_url'"),
        ("[providers.openai-work]", "providers.openai-work", 'provider = "openai"'),
        ("[providers.lab]", "providers.lab.base_url", "http://127.0.0.1:9000"),
        ('[providers.work]\nprovider = "opneai"', "providers.work.provider", "'openai'"),
        ('[providers.openai]\nbills_url = "http://h"', "`bills_url`", "https://"),
        ('[providers.openai]\nadmin_key_env = "sk-admin-1"', "`admin_key_env`", "never the key"),
        ('[providers.openai]\nprojects = "p"', "providers.openai.projects", "in brackets"),
        ('[providers.anthropic]\nbills_api = "new"', "anthropic.bills_api", '"analytics"'),
        ('[providers.gemini]\nbigquery_table = "a.b.c` x"', "`bigquery_table`", "a dataset"),
        ("[bills]\nrefresh_hours = 0", "bills: `refresh_hours`", "Leave it out"),
        ("[bills]\ntolerance_usd = nan", "bills: `tolerance_usd`", "0 or more"),
        ("[bills]\ntolerance = 1", "bills.tolerance", "'tolerance_usd'"),
        ('[aliases]\ngpt-5.4 = "x"', "aliases", "in quotes"),
        ('[[discounts]]\nprovider = "*"\npercent = 150', "discounts #1", "15%"),
        ('[[discounts]]\nprovider = "*"\npercent = 5\naccount = "x"', "#1.account", "default"),
        ('[[free]]\nprovider = "gemini"\nkey = "AIza-real"', "free #1", "fingerprint"),
        (ENTRY + "inptu = 2", "prices #1.inptu", "Did you mean 'input'"),
        (ENTRY + 'input = "$2"', "prices #1.input", "input = 2.5"),
        (ENTRY + "input = -2", "prices #1: `input`", "from 0"),
        (ENTRY + "input = nan", "prices #1: `input`", "from 0"),
        (ENTRY, "prices #1", "input = 2"),
        (ENTRY + "input = 2\ntiers = { felx = 0.5 }", "prices #1.tiers.felx", "'flex'"),
        (ENTRY + 'input = 2\nfrom = "15/12/2026"', "prices #1.from", "from = 2026-12-15"),
        (ENTRY + "input = 2\nlong_context = { input = 4 }", "long_context.above", "200_000"),
        ((ENTRY + "input = 2\n") * 2, "prices #2", "later `from`"),
        ('[[prices]]\nmodel = "m"\ninput = 2', "prices #1.provider", '"*"'),
        (ENTRY.replace("openai", "antropic") + "input = 2", "prices #1.provider", "'anthropic'"),
        ('[prices]\nmodel = "m"', "prices", "two brackets"),
    ],
)
def test_a_wrong_setting_names_its_file_its_key_and_the_fix(tmp_path, text, key, fix):
    (tmp_path / "tokenbook.toml").write_text(text)
    with pytest.raises(SettingsError) as raised:
        load_settings(tmp_path)
    for part in (str(tmp_path / "tokenbook.toml"), key, fix):
        assert part in str(raised.value)


def test_a_file_from_notepad_keeps_its_exact_rates(tmp_path):
    text = "# 계약 단가\n" + ENTRY + "input = 0.1000000000000001"
    (tmp_path / "tokenbook.toml").write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert load_settings(tmp_path).prices[0].input == Decimal("0.1000000000000001")


def test_another_encoding_is_named(tmp_path):
    (tmp_path / "tokenbook.toml").write_text("# 계약 단가", encoding="cp949")
    with pytest.raises(SettingsError, match="UTF-8"):
        load_settings(tmp_path)
