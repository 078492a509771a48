"""Regenerates the tables of the benchmark pages from the results stored in benchmarks/figures.

    python -m benchmarks tables

A benchmark stores its rows in NAME.csv with `record_table`. On a page, the paragraph after the
line `<!-- table: NAME -->` is that table. `<!-- table: NAME ARGUMENT -->` is computed from it by
`VIEWS[NAME]`.
"""

import csv
import platform
import re
import subprocess
from itertools import zip_longest
from pathlib import Path

import psutil

from benchmarks.common import ROOT, create_parser, format_cells, format_header, format_row
from benchmarks.contenders.comparison import VIEWS

FIGURES = ROOT / "benchmarks" / "figures"
PAGES = [ROOT / "docs" / name for name in ("benchmarks.md", "field-benchmarks.md")]
PROVENANCE = ["Host", "Commit"]
TABLE_PATTERN = re.compile(r"^(<!-- table: (\S+) ?(.*) -->\n\n)(?:.+\n)+", re.MULTILINE)


def describe_host():
    path = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", path.read_text() if path.exists() else "")
    frequency = psutil.cpu_freq()
    speed = f" at {(frequency.max or frequency.current) / 1000:.1f} GHz" if frequency else ""
    return (model[1] if model else platform.machine()) + speed


def get_commit():
    """Return the abbreviated hash of HEAD, or "" outside a git checkout."""
    command = ["git", "rev-parse", "--short", "HEAD"]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout.strip()


def read_records(name):
    """Return the stored rows of table `name`, as dicts from column to cell."""
    path = FIGURES / f"{name}.csv"
    text = path.read_text(encoding="utf-8") if path.exists() else ""
    return list(csv.DictReader(text.splitlines()))


def store_record(name, record, key_columns):
    """Replace the stored row that equals `record` in `key_columns`, or else append `record`."""
    rows = [*read_records(name), record]
    merged = {tuple(row.get(column) for column in key_columns): row for row in rows}
    with (FIGURES / f"{name}.csv").open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, list(record), extrasaction="ignore", lineterminator="\n")
        writer.writeheader()
        writer.writerows(merged.values())


def record_table(name, header, rows, key_count=1, store=True):
    """Print each of `rows` as soon as it is computed, and if `store`, merge it into table `name`.

    The first `key_count` cells identify a row. Cells beyond `header` are printed and not stored.
    """
    provenance = dict(zip(PROVENANCE, (describe_host(), get_commit()), strict=True))
    print("\n" + format_header(header))
    for row in rows:
        print(format_row(row), flush=True)
        if store:
            record = dict(zip_longest(header, format_cells(row)[: len(header)], fillvalue=""))
            store_record(name, record | provenance, header[:key_count])


def render_table(name, argument=""):
    records = read_records(name)
    if argument:
        records = VIEWS[name](records, argument)
    if not records:
        return "No results are stored.\n"
    header = [column for column in records[0] if column not in PROVENANCE]
    rows = (format_row(record[column] for column in header) for record in records)
    return "\n".join([format_header(header), *rows, ""])


def render_page(text):
    return TABLE_PATTERN.sub(lambda match: match[1] + render_table(match[2], match[3]), text)


if __name__ == "__main__":
    create_parser(__doc__).parse_args()
    for page in PAGES:
        page.write_text(render_page(page.read_text(encoding="utf-8")), encoding="utf-8")
