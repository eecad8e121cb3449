"""Which account serves a model's name, and the list of the names that can be asked for."""

import re
from collections.abc import Callable, Iterator
from functools import lru_cache

from tokenbook.config.settings import Account
from tokenbook.model.errors import suggest
from tokenbook.model.periods import now_ms
from tokenbook.pricing.book import PriceBook
from tokenbook.pricing.lookup import own_entries
from tokenbook.providers.registry import PROVIDERS

# The providers whose models are listed without a table in the settings.
_ALWAYS_LISTED = ("openai", "anthropic", "gemini", "upstage")
_NOT_FOR_CHAT = re.compile(
    r"embed|moderation|tts|whisper|transcribe|realtime|live|dall-e|gpt-image|imagen|sora|veo|decide"
)
# Gemini takes the name in its URL, where a slash could make a call look like a free request.
_is_gemini_name = re.compile(r"(models/)?[A-Za-z0-9_.@-]+").fullmatch


class NoSuchModel(Exception):
    """Its message is for the caller."""


class ModelRoutes:
    def __init__(
        self, book: PriceBook, accounts: list[Account], default: str | None = None
    ) -> None:
        """`default` is the account for a name that belongs to no one provider."""
        self.book, self._default = book, default
        self.accounts = {account.path_name: account for account in accounts}
        self.route = lru_cache(maxsize=1024)(self._route)

    def _route(self, model: str) -> tuple[Account, str]:
        """The account, and the provider's own name for the model."""
        prefix, slash, rest = model.partition("/")
        account = self.accounts.get(prefix.lower()) if slash else None
        if account is None:
            account, rest = self.accounts[self._owner_of(model)], model
        name = account.path_name
        if not rest:
            raise NoSuchModel(f"{model!r} names no model. Add one after the slash.")
        if account.provider.name == "gemini" and not _is_gemini_name(rest):
            raise NoSuchModel(
                f"a Gemini model's name has only letters, digits and _.@- after {name}/."
            )
        if account.provider.chat_path is None:
            raise NoSuchModel(f"{name} has no chat endpoint that a model's name alone can reach.")
        if not account.base_url:
            raise NoSuchModel(
                f"{name} has no address. Give it a base_url under [providers.{name}]."
            )
        return account, rest

    def _owner_of(self, model: str) -> str:
        """The user's word first, then the maker's: a wrong guess would send a key astray."""
        name = model.lower()
        settings = self.book.settings
        named = {
            account.path_name
            for account in self.accounts.values()
            if name in map(str.lower, account.settings.deployments)
        }
        makers = {p.name for p in PROVIDERS.values() if p.makes(name.removeprefix("models/"))}
        priced = {entry.provider for entry in settings.prices if entry.model.lower() == name}
        owners = sorted(named or makers or priced & self.accounts.keys())
        if len(owners) == 1:
            return owners[0]
        if self._default:
            return self._default
        prefix, slash, _ = name.partition("/")
        fix = "Put the provider before it, as in gemini/ or anthropic/."
        if owners:
            fix = f"Put one of these before it: {', '.join(f'{owner}/' for owner in owners)}."
        elif slash:
            fix = f"No provider is named {prefix[:40]!r}. {suggest(prefix[:40], self.accounts)}"
        raise NoSuchModel(f"the model {model[:100]!r} belongs to no one provider. {fix}")

    def listing(self, keep: Callable[[str, str], bool] = lambda *_: True) -> dict[str, object]:
        """`GET /v1/models`: the chat models that have a price today. Any other can be asked for."""
        configured = self.book.settings.providers
        data = [
            {"id": f"{name}/{model}", "object": "model", "created": 0, "owned_by": a.provider.name}
            for name, a in self.accounts.items()
            if a.base_url
            and a.provider.chat_path
            and (name in _ALWAYS_LISTED or name in configured)
            for model in sorted(set(self._models_of(a)))
            if keep(name, model)
        ]
        return {"object": "list", "data": data}

    def _models_of(self, account: Account) -> Iterator[str]:
        provider, now = account.provider, now_ms()
        yield from account.settings.deployments
        for entry in (*self.book.settings.prices, *own_entries()):
            is_for_chat = "output" in entry.by_kind() and not _NOT_FOR_CHAT.search(entry.model)
            if entry.provider == provider.name and is_for_chat:
                yield entry.model
        for table in provider.price_tables[:1]:
            for listed in self.book.catalog.listings(table):
                writes = any(c.covers(now) and "output" in c.bands[0].rates for c in listed.cards)
                is_its_own = not provider.models or provider.makes(listed.model)
                if writes and is_its_own and not _NOT_FOR_CHAT.search(listed.model):
                    yield listed.model
