"""The two ways that a translation fails."""

from tokenbook.model.errors import InputError, TokenbookError


class Untranslatable(InputError):
    """A request that cannot be honoured. `param` is the path of the field at fault."""

    def __init__(self, param: str, problem: str) -> None:
        super().__init__(param, problem)
        self.param = param
        self.problem = problem

    def __str__(self) -> str:
        return f"`{self.param}` {self.problem}"

    def inside(self, parent: str) -> "Untranslatable":
        """Paths are built on the way out, so that a good request pays nothing for them."""
        return Untranslatable(f"{parent}.{self.param}" if self.param else parent, self.problem)


class FailedReply(TokenbookError):
    """A reply that is the provider's error, is cut short, or cannot be read."""

    def __init__(self, message: str, status: int, code: str | None) -> None:
        super().__init__(message, status, code)
        self.message = message
        self.status = status
        self.code = code

    def __str__(self) -> str:
        return self.message
