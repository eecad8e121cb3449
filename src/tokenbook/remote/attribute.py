"""Puts a key's name and tags on a record that its holder made."""

from msgspec.structs import replace

from tokenbook.metering.tags import Tags
from tokenbook.model.call import Call
from tokenbook.model.reported import reported_id
from tokenbook.remote.messages import SEAL_MARK


def tags_of(record: Call) -> Tags:
    return Tags(record.feature, record.user, record.session, record.tags)


def with_tags(record: Call, tags: Tags) -> Call:
    return replace(
        record, feature=tags.feature, user=tags.user, session=tags.session, tags=tags.others
    )


def stamped(record: Call, key_name: str, key_tags: Tags) -> Call:
    """With the id that it has in the server's ledger."""
    record = replace(with_tags(record, key_tags.over(tags_of(record))), key=key_name)
    return replace(record, id=reported_id(record, record.id.partition(SEAL_MARK)[0]))
