"""Decides whether a logged call is spend: by its log, or else by what the user has said."""

from functools import cache
from pathlib import Path
from typing import Literal, NamedTuple

import msgspec

from tokenbook.config.home import write_private_file
from tokenbook.metering.coding_agents import CLAUDE_CODE, CODEX, GEMINI_CLI
from tokenbook.model.call import BILLED, SUBSCRIPTION
from tokenbook.model.errors import InputError
from tokenbook.providers.registry import provider_named

ANSWERS_FILE = "agent-billing.json"
USUAL_PROVIDERS = {CLAUDE_CODE: "anthropic", CODEX: "openai", GEMINI_CLI: "gemini"}
# A call that its log shows was made on a login has this tag, by which an answer finds it later.
CREDENTIAL_TAG, LOGIN = "credential", "login"
AGENTS_THAT_LOG_LOGINS = (CLAUDE_CODE,)


def route_name(agent: str, provider: str, is_login: bool = False) -> str:
    """An agent may use one provider, or a login, on a subscription, and another by the token."""
    if USUAL_PROVIDERS.get(agent) != provider:
        return f"{agent}/{provider}"
    return f"{agent}/{LOGIN}" if is_login else agent


class Answer(msgspec.Struct, frozen=True):
    """How the calls of one route are paid for, from a time on."""

    billing: Literal["billed", "subscription"]
    since_ms: int = 0


# Each route's answers, oldest first. A route that has none is waiting for one.
Answers = dict[str, list[Answer]]


def load_answers(home: Path) -> Answers:
    file = home / ANSWERS_FILE
    try:
        return msgspec.json.decode(file.read_bytes(), type=Answers)
    except FileNotFoundError:
        return {}
    except (OSError, msgspec.DecodeError) as error:
        raise InputError(f"{file} cannot be read: {error}. Delete it, and answer again.") from None


def save_answers(home: Path, answers: Answers) -> None:
    write_private_file(home / ANSWERS_FILE, msgspec.json.encode(answers), durable=True)


class Decision(NamedTuple):
    """How some calls of one route were counted, and on what grounds."""

    route: str
    billing: str
    grounds: Literal["log", "option", "answer", "assumed"]


_decision = cache(Decision)  # An import has few kinds, and many calls.


class LogBilling:
    """Decides for the calls of one import."""

    def __init__(self, answers: Answers, chosen: str | None) -> None:
        """`chosen` is the import's own option, which comes before the stored answers."""
        self._answers, self._chosen = answers, chosen

    def decide(
        self, agent: str, provider: str, time_ms: int, shown: str | None, credential: str | None
    ) -> Decision:
        route = route_name(agent, provider, credential == LOGIN)
        # Other providers' coding plans come with keys, but the plans of an agent's maker do not.
        if credential == "key" and provider == USUAL_PROVIDERS.get(agent):
            shown = BILLED
        if shown or not provider_named(provider).sells_subscriptions:
            return _decision(route, shown or BILLED, "log")
        if self._chosen:
            return _decision(route, self._chosen, "option")
        for answer in reversed(self._answers.get(route, ())):
            if answer.since_ms <= time_ms:
                return _decision(route, answer.billing, "answer")
        return _decision(route, SUBSCRIPTION, "assumed")
