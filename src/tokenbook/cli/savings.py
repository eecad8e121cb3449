"""`tokenbook savings`"""

from tokenbook.cli.first_call import print_no_calls
from tokenbook.cli.options import Since, TableOrJson, Until, Where, Zone, open_query
from tokenbook.cli.output import print_json
from tokenbook.ledger.query import Query
from tokenbook.render import tables


def savings(
    since: Since = None,
    until: Until = None,
    where: Where = None,
    zone: Zone = None,
    form: TableOrJson = "table",
) -> None:
    """Rank the ways to spend less, by repricing your own calls of the last 30 days."""
    from tokenbook.render.savings import savings_text
    from tokenbook.services.reports import find_savings

    with open_query(None, where, since, until, zone) as (books, query):
        found = find_savings(books, query)
        if form == "json":
            print_json(found.to_json())
        elif found.models.lines:
            print(savings_text(found, tables.terminal_width()))
        elif books.store.time_span(Query()):
            period = f"from {found.query.since} to {found.query.until}"
            print(f"No call {period} matches. Try an earlier --since, or no --where.")
        else:
            print_no_calls(books.store)
