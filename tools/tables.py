"""Tables on standard output. Every cell is plain text, whatever a model or a file is called."""

from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text


def print_table(
    title: str,
    header: Sequence[str] | None,
    rows: Iterable[Sequence[object]],
    *,
    text: bool = False,
    err: bool = False,
) -> None:
    """Columns after the first are aligned as numbers, unless they are `text`."""
    table = Table(
        box=box.SIMPLE_HEAD if header else None, show_header=bool(header), show_edge=False
    )
    for index, name in enumerate(header or ("", "")):
        table.add_column(
            Text(name),
            justify="right" if header and index and not text else "left",
            overflow="fold",
        )
    for row in rows:
        table.add_row(*(Text(str(cell)) for cell in row))
    console = Console(stderr=err)
    if not console.is_terminal:
        console.width = 200
    console.print(Text(title, style="bold"), table, "")


def megabytes(size: float) -> str:
    return f"{size / 1e6:,.1f} MB"
