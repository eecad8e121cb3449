"""What calls can be grouped and filtered by."""

from tokenbook.model.errors import InputError, suggest

TAG_PREFIX = "tag:"
PERIODS = ("hour", "day", "week", "month")
# fmt: off
FIELDS = (
    "provider", "account", "model", "feature", "user", "session", "tier", "key", "api", "status",
    "finish_reason", "error", "source", "billing", "usage_status", "cost_status", "list_status",
)
# fmt: on


def dimension_named(spelling: str) -> str:
    name = spelling.strip().lower()
    if name.startswith((TAG_PREFIX, "tag.")) and name[len(TAG_PREFIX) :]:
        tag = name[len(TAG_PREFIX) :]
        return tag if tag in ("feature", "user", "session") else TAG_PREFIX + tag
    name = name.replace("-", "_").replace(" ", "_")
    if name in PERIODS or name in FIELDS:
        return name
    if name in ("tag", "tags", TAG_PREFIX):
        raise InputError("Name the tag, as in tag:team.")
    raise InputError(
        f"{spelling!r} is not a field. {suggest(name, [*PERIODS, *FIELDS, 'tag:NAME'])}"
    )
