"""A turn that one process has at a time, and loses by not asking for it again."""

import os
from typing import Any

_TAKE = """
if (redis.call('GET', KEYS[1]) or ARGV[1]) ~= ARGV[1] then return 0 end
if ARGV[2] == '0' then return redis.call('DEL', KEYS[1]) end
redis.call('SET', KEYS[1], ARGV[1], 'PX', ARGV[2])
return 1
"""
_PROCESS = os.urandom(8).hex()


def take_lease(client: Any, name: str, holder: object, length_ms: int) -> bool:
    """Take or renew it for `holder`, an object of this process. A length of 0 gives it up."""
    owner = f"{_PROCESS} {os.getpid()} {id(holder)}"
    return bool(client.eval(_TAKE, 1, f"tokenbook:lease:{name}", owner, length_ms))
