"""Prints a benchmark's tables as Markdown, and keeps them as JSON under results/."""

from __future__ import annotations

import json
from collections.abc import Iterable
from pathlib import Path

Row = dict[str, str | int | float | None]


def _cell(value: str | int | float | None) -> str:
    if isinstance(value, float):
        return f"{value:.0f}" if value >= 100 else f"{value:.1f}" if value >= 10 else f"{value:.2f}"
    return "-" if value is None else str(value)


class Report:
    def __init__(self, name: str, subject: str) -> None:
        self.path = Path("results", f"{name}.json")
        self.path.parent.mkdir(exist_ok=True)
        self.subject = subject
        self.tables: dict[str, list[Row]] = {}
        print(f"# {name}: {subject}")

    def add(self, title: str, rows: Iterable[Row]) -> list[Row]:
        table = self.tables[title] = list(rows)
        print(f"\n## {title}\n\n| {' | '.join(table[0])} |\n|{'---|' * len(table[0])}")
        for row in table:
            print(f"| {' | '.join(map(_cell, row.values()))} |", flush=True)
        self.path.write_text(json.dumps({"subject": self.subject, "tables": self.tables}, indent=1))
        return table
