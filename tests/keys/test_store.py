"""The file of virtual keys."""

import errno

import pytest

from tokenbook.keys.store import create_key, read_keys, revoke_key
from tokenbook.model.errors import SettingsError


def test_a_file_that_cannot_be_written_is_reported(home, monkeypatch):
    def fail(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("os.fsync", fail)
    with pytest.raises(SettingsError, match=r"keys\.json cannot be written"):
        create_key(home, "search")


def test_revoking_a_reused_name_revokes_its_latest_key(home):
    create_key(home, "search")
    first = revoke_key(home, "search")
    latest, _ = create_key(home, "search")
    second = revoke_key(home, "search")
    assert (second.hash, bool(second.revoked_ms)) == (latest.hash, True)
    assert read_keys(home) == [first, second]
