"""The screen of `gpusched top`."""

from time import sleep

from rich.live import Live
from rich.text import Text

from gpusched.protocol.reports import Activity
from gpusched_cli import tables
from gpusched_cli.terminal import table_lines
from gpusched_client import Client

_LEAST_ROWS = 3


def page(activity: Activity, height: int | None) -> Text:
    fixed = [tables.devices(activity.status), tables.cards(activity), tables.users(activity.status)]
    lists = [tables.jobs(activity.jobs), tables.faults(activity.faults)]
    if height:
        left = height - sum(len(table.rows) + 2 for table in fixed) - 2 * len(lists)
        lists = [t._replace(rows=t.rows[: max(left // len(lists), _LEAST_ROWS)]) for t in lists]
    lines = []
    for table in fixed + lists:
        if table.rows:
            heading, *rows = table_lines(*table)
            lines += [Text(heading, "bold reverse"), *map(Text, rows), Text()]
    return Text("\n", no_wrap=True, overflow="ellipsis").join(lines[:-1])


def keep_showing(client: Client) -> None:
    with Live(screen=True, auto_refresh=False) as live:
        while True:
            live.update(page(client.activity(), live.console.height), refresh=True)
            sleep(1)
