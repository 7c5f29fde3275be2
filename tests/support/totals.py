from asgi_recorder._record.columns import FOR_TOTALS, columns_of, groups_of
from asgi_recorder._record.stats import Stats


def total_of(records):
    """The `total` of the stats, for records in no store."""
    stats, columns = Stats(), columns_of(enumerate(records), FOR_TOTALS)
    stats.add(groups_of(columns, columns["model"]))
    return stats.result()["total"]
