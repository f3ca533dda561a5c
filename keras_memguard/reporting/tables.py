"""Small tables, as text and as HTML. The first row is the heading."""

import html
from collections.abc import Sequence
from typing import Any

Table = Sequence[Sequence[str]]

_COLUMNS = {
    "batch_size": ("batch", "{:,.0f}"),
    "learning_rate_scale": ("rate", "x{:.3g}"),
    "host_mem_mb": ("host (MiB)", "{:,.0f}"),
    "host_peak_mb": ("host peak (MiB)", "{:,.0f}"),
    "host_limit_mb": ("host limit (MiB)", "{:,.0f}"),
    "gpu_mem_mb": ("GPU (MiB)", "{:,.0f}"),
    "gpu_peak_mb": ("GPU peak (MiB)", "{:,.0f}"),
    "gpu_limit_mb": ("GPU limit (MiB)", "{:,.0f}"),
}


def memory_table(rows: Sequence[dict[str, Any]], most: int | None = None) -> Table:
    """A line for each row of memory figures; beyond `most`, those in the middle are left out."""
    keys = [key for key in _COLUMNS if any(row.get(key) is not None for row in rows)]
    lines = [
        [f"{row['epoch'] + 1}{'' if row.get('finished', True) else ' (unfinished)'}"]
        + ["" if row.get(key) is None else _COLUMNS[key][1].format(row[key]) for key in keys]
        for row in rows
    ]
    if most and len(lines) > most:
        lines[most // 2 : -most // 2] = [["..."] + [""] * len(keys)]
    return [["epoch", *(_COLUMNS[key][0] for key in keys)], *lines]


def as_text(table: Table) -> str:
    """
    >>> print(as_text([["name", "size"], ["weights", "12"]]))
    name     size
    weights    12
    """
    first, *widths = (max(map(len, column)) for column in zip(*table, strict=True))
    lines = ([row[0].ljust(first), *map(str.rjust, row[1:], widths, strict=True)] for row in table)
    return "\n".join("  ".join(line).rstrip() for line in lines)


def as_html(table: Table, left: int = 1) -> str:
    """With no colours of its own, so that it suits any theme. `left` columns hold words."""

    def cells(row: Sequence[str], tag: str) -> str:
        sides = ["left"] * left + ["right"] * len(row)
        return "".join(
            f'<{tag} style="text-align:{side};padding:2px 10px">{html.escape(text)}</{tag}>'
            for text, side in zip(row, sides, strict=False)
        )

    body = "".join(f"<tr>{cells(row, 'td')}</tr>" for row in table[1:])
    return f"<table><thead><tr>{cells(table[0], 'th')}</tr></thead><tbody>{body}</tbody></table>"
