"""Generates realistic agent logs: mostly tool output, with each call logged more than once."""

import json
import uuid
from datetime import UTC, datetime, timedelta
from random import Random

CALLS_PER_SESSION = 100
_CODE = 'def total(rows):\n    """Adds up the "rows"."""\n    return sum(r.cost for r in rows)\n'


class _Session:
    def __init__(self, number, calls=CALLS_PER_SESSION):
        self.rng, self._calls = Random(number), calls
        self.id = self.uuid()
        self.folder = f"/home/dev/project-{number % 12}"
        self._clock = datetime(2026, 11, 1, tzinfo=UTC) + timedelta(hours=3 * number)

    def uuid(self):
        return str(uuid.UUID(int=self.rng.getrandbits(128)))

    def now(self):
        self._clock += timedelta(milliseconds=self.rng.randrange(100, 9000))
        return self._clock.isoformat(timespec="milliseconds").replace("+00:00", "Z")

    def text(self, median_bytes):
        return _CODE * (1 + int(self.rng.lognormvariate(0, 1.1) * median_bytes / len(_CODE)))

    def counts(self):
        """Yield each call's cached, fresh and output tokens, as the context grows."""
        context = 15_000
        for _ in range(self._calls):
            fresh, output = self.rng.randrange(200, 2500), self.rng.randrange(40, 900)
            yield context, fresh, output
            context += fresh


def _claude_code(session):
    def entry(kind, message, **more):
        head = {"parentUuid": session.uuid(), "isSidechain": False, "cwd": session.folder}
        head |= {"sessionId": session.id, "version": "2.1.200", "gitBranch": "main", "type": kind}
        return (
            head | {"message": message, "uuid": session.uuid(), "timestamp": session.now()} | more
        )

    for cached, fresh, output in session.counts():
        response = {"id": f"msg_01{session.uuid()[:22]}", "type": "message", "role": "assistant"}
        request_id = f"req_01{session.uuid()[:22]}"
        lifetimes = {"ephemeral_5m_input_tokens": 0, "ephemeral_1h_input_tokens": fresh}
        usage = {"input_tokens": 3, "cache_creation_input_tokens": fresh}
        usage |= {"cache_read_input_tokens": cached, "cache_creation": lifetimes}
        for blocks_left in reversed(range(session.rng.randint(1, 3))):
            counts = usage | {"output_tokens": 8 if blocks_left else output}
            block = {
                "model": "claude-sonnet-4-6",
                "content": [{"type": "text", "text": session.text(400)}],
                "stop_reason": None if blocks_left else "tool_use",
                "usage": counts | {"service_tier": "standard"},
            }
            yield entry("assistant", response | block, requestId=request_id)
        result = session.text(2000)
        content = [{"type": "tool_result", "tool_use_id": session.uuid(), "content": result}]
        yield entry("user", {"role": "user", "content": content}, toolUseResult={"stdout": result})


def _codex(session):
    def entry(kind, **payload):
        return {"timestamp": session.now(), "type": kind, "payload": payload}

    yield entry("session_meta", id=session.id, cwd=session.folder, model_provider="openai")
    total = {}
    for number, (cached, fresh, output) in enumerate(session.counts()):
        if number % 10 == 0:
            yield entry("turn_context", cwd=session.folder, model="gpt-5.4")
        last = {"input_tokens": cached + fresh, "cached_input_tokens": cached}
        last |= {"output_tokens": output, "reasoning_output_tokens": output // 3}
        last["total_tokens"] = cached + fresh + output
        total = {name: total.get(name, 0) + count for name, count in last.items()}
        yield entry("response_item", type="reasoning", encrypted_content=session.text(1200))
        yield entry("response_item", type="function_call", arguments=session.text(200))
        yield entry("token_usage_record", response_id=f"resp_{session.uuid()}", usage=last)
        yield entry("response_item", type="function_call_output", output=session.text(2000))
        info = {"total_token_usage": total, "last_token_usage": last}
        yield entry("event_msg", type="token_count", info=info)


def _gemini_cli(session):
    yield {"sessionId": session.id, "projectHash": session.uuid(), "startTime": session.now()}
    for cached, fresh, output in session.counts():
        tokens = {"input": cached + fresh, "output": output, "cached": cached, "thoughts": 50}
        message = {"id": session.uuid(), "timestamp": session.now(), "type": "gemini"}
        message |= {"content": session.text(400), "model": "gemini-2.5-pro"}
        message["tokens"] = tokens | {"tool": 0, "total": cached + fresh + output + 50}
        yield message
        yield message | {"toolCalls": [{"name": "read_file", "result": session.text(2000)}]}
        yield {"$set": {"lastUpdated": session.now()}}


# Each agent, by ccusage's name: its entry generator, and its path in the home folder.
AGENTS = {
    "claude": (_claude_code, ".claude/projects/project-{project}/{id}.jsonl"),
    "codex": (_codex, ".codex/sessions/2026/11/01/rollout-{number:05}-{id}.jsonl"),
    "gemini": (_gemini_cli, ".gemini/tmp/project-{project}/chats/session-{id}.jsonl"),
}


def log_path(home, agent, number):
    return home / AGENTS[agent][1].format(
        number=number, project=number % 12, id=_Session(number).id
    )


def write_logs(home, agent, sessions, first=0, calls=CALLS_PER_SESSION):
    """Return the number of bytes written. A session with more calls begins with the same ones."""
    size = 0
    for number in range(first, first + sessions):
        path = log_path(home, agent, number)
        path.parent.mkdir(parents=True, exist_ok=True)
        entries = AGENTS[agent][0](_Session(number, calls))
        lines = (json.dumps(entry, separators=(",", ":")) + "\n" for entry in entries)
        size += path.write_bytes("".join(lines).encode())
    return size
