"""Output in three styles: rich on a terminal, plain columns elsewhere, and Markdown on request."""

import contextlib
import sys
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

_COLORS = {"ok": "green", "wrong": "bold red", "failed": "bold red"}


@dataclass(frozen=True)
class Table:
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    numeric: Collection[int] = ()  # the columns that are aligned to the right
    notes: Sequence[str] = ()
    colors: Mapping[str, str] = field(default_factory=_COLORS.copy)  # by a cell's last word

    def _aligned(self) -> list[list[str]]:
        lines = [self.header, *self.rows]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        return [
            [cell.rjust(widths[i]) if i in self.numeric else cell.ljust(widths[i]) for i, cell in enumerate(line)]
            for line in lines
        ]

    @property
    def width(self) -> int:
        return len("  ".join(self._aligned()[0]))

    def plain(self) -> str:
        title = [f"\n== {self.title}"] if self.title else []
        body = ["  ".join(line).rstrip() for line in self._aligned()] if self.rows else []
        return "\n".join([*title, *body, *self.notes])

    def markdown(self) -> str:
        rule = ["---:" if i in self.numeric else "---" for i in range(len(self.header))]
        body = "\n".join(f"| {' | '.join(line)} |" for line in (self.header, rule, *self.rows))
        blocks = [f"### {self.title}" if self.title else "", body if self.rows else "", *self.notes]
        return "".join(f"\n{block}\n" for block in blocks if block).rstrip("\n")


class Output:
    def __init__(self, markdown: bool = False) -> None:
        self.markdown = markdown
        self._console = None
        if not markdown and sys.stdout.isatty():
            from rich.console import Console

            self._console = Console(markup=False, highlight=False)

    def line(self, text: str) -> None:
        print(f"\n{text}" if self.markdown else text, flush=True)

    def table(self, table: Table) -> None:
        # A narrow terminal gets plain lines, since rich would break numbers across rows to fit.
        if self._console is None or table.width > self._console.width:
            print(table.markdown() if self.markdown else table.plain(), flush=True)
            return
        import rich.box
        import rich.table
        from rich.text import Text

        self._console.print(f"\n{table.title}" if table.title else "", style="bold")
        grid = rich.table.Table(box=rich.box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
        for i, name in enumerate(table.header):
            grid.add_column(name, justify="right" if i in table.numeric else "left")
        for row in table.rows:
            grid.add_row(*(Text(cell, table.colors.get(cell.rpartition(" ")[2], "")) for cell in row))
        if table.rows:
            self._console.print(grid)
        for note in table.notes:
            self._console.print(note, style="dim")

    @contextlib.contextmanager
    def progress(self, total: int) -> Iterator[Callable[[str], None]]:
        """Yields a function to call as each of `total` steps begins. Only a terminal shows the bar."""
        if self._console is None:
            yield lambda _: None
            return
        from rich.progress import Progress

        # It is redrawn only between steps, since a thread that did so would disturb the timings.
        with Progress(console=self._console, transient=True, auto_refresh=False) as bar:
            task = bar.add_task("", total=total, completed=-1)
            yield lambda step: bar.update(task, description=f"{step:40}", advance=1, refresh=True)
