"""Records that a key's holder made and sent us, which we did not see for ourselves."""

import hashlib

from tokenbook.model.call import Call

# After the time, where any other id has a hexadecimal digit.
_MARK = "k"


def reported_id(record: Call, own_id: str) -> str:
    """Of the key and all that places the call, so that no later record can move its spend."""
    tags = record.feature, record.user, record.session, sorted(record.tags.items())
    place = record.key, own_id, record.time_ms, record.provider, record.account, record.api, tags
    return f"{record.time_ms:011x}{_MARK}{hashlib.sha256(ascii(place).encode()).hexdigest()[:16]}"


def is_reported(record: Call) -> bool:
    return record.id[11:12] == _MARK
