"""Re-exports that go away once their users ask the registry."""

from tokenbook.providers.registry import BASE_URL_VARIABLES, BaseUrlVariable

__all__ = ["BASE_URL_VARIABLES", "BaseUrlVariable"]
