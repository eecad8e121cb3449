"""Editing `store` can never split a ledger or silently lose it."""

import sys

import pytest

from tests.support.budgets import budget
from tests.support.clickhouse import ledger_at, server_at
from tests.support.records import finished
from tests.support.varied import add
from tokenbook.config.loading import (
    LAST_GOOD_FILE,
    last_good_settings,
    load_settings,
    parse_settings,
)
from tokenbook.ledger.journal import Journal
from tokenbook.ledger.query import Query
from tokenbook.model.errors import LedgerError, SettingsError


def ids(home, url):
    with ledger_at(home, url) as store:
        return [call.id for call in store.calls(Query())]


@pytest.mark.parametrize(
    ("first", "then"), [("file", "server"), ("server", "file"), ("server", "another")]
)
def test_another_store_is_rejected_and_calls_wait(tmp_path, clickhouse, first, then):
    urls = {"file": None, "server": clickhouse.new_url(), "another": clickhouse.new_url()}
    with ledger_at(tmp_path, urls[first]) as store:
        add(store, [finished("a")])
    journal = Journal(tmp_path)
    journal.append(finished("b"))
    journal.close()
    with pytest.raises(LedgerError, match="tokenbook migrate"):
        ids(tmp_path, urls[then])
    assert ids(tmp_path, urls[first]) == ["a", "b"]


def test_an_empty_file_can_be_left_for_a_server_and_its_open_writer_stops(tmp_path, clickhouse):
    with ledger_at(tmp_path, None) as file:
        assert ids(tmp_path, clickhouse.new_url()) == []
        with pytest.raises(LedgerError, match="restart tokenbook"):
            add(file, [finished("a")])


def test_a_ledger_is_recognized_by_its_id_and_not_by_its_address(tmp_path, clickhouse):
    url = clickhouse.new_url()
    with ledger_at(tmp_path, url) as store:
        add(store, [finished("a")])
    database = url.rpartition("/")[2]
    server_at(url).command(f"RENAME DATABASE {database} TO {database}_2")
    with pytest.raises(LedgerError, match="no longer holds this home folder's ledger"):
        ids(tmp_path, url)
    assert ids(tmp_path, f"{url}_2") == ["a"]


@pytest.mark.parametrize(
    "url",
    [
        "postgres://u:hunter2@h/db",
        "clickhouse://u:hunter2@h:port/db",
        "clickhouse://u:hunter2/x@h/db",
        "clickhouse://h/db?password=hunter2",
        "clickhouse://u:hunter2@h/a`b",
        "clickhouse://u:hunter2@[/db",
        "",
    ],
)
def test_a_wrong_url_is_rejected_and_not_repeated(url):
    with pytest.raises(SettingsError, match="store: write it like") as refusal:
        parse_settings(f'store = "{url}"')
    assert "hunter2" not in str(refusal.value)


def test_a_url_is_shown_without_its_password():
    settings = parse_settings('store = "clickhouses://me:hunter2%40@[::1]"')
    assert str(settings.store_service) == "clickhouses://me@[::1]:8443/tokenbook"
    assert settings.store_service.password == "hunter2@"
    assert "hunter2" not in repr(settings)


def test_the_last_good_settings_keep_no_password(tmp_path):
    urls = 'store = "clickhouse://me:hunter2@db"\ncounters = "redis://:hunter2@cache"\n'
    (tmp_path / "tokenbook.toml").write_text(urls + budget())
    assert load_settings(tmp_path).store_service.password == "hunter2"
    assert "hunter2" not in (tmp_path / LAST_GOOD_FILE).read_text()
    kept = last_good_settings(tmp_path)
    assert kept.store == "clickhouse://me@db:8123/tokenbook"
    assert kept.counters == "redis://cache:6379/0"


def test_a_missing_extra_gives_the_command(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "clickhouse_connect", None)
    with pytest.raises(SettingsError, match=r"pip install '\.\[clickhouse]'"):
        ids(tmp_path, "clickhouse://127.0.0.1:9")
