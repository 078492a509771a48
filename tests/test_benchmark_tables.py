"""The stored results of the benchmarks, and the tables that are generated from them."""

from benchmarks import tables
from benchmarks.contenders.comparison import HEADER, compare_contenders


def test_the_pages_match_the_stored_results():
    """`python -m benchmarks tables` regenerates them."""
    text = "\n".join(page.read_text(encoding="utf-8") for page in tables.PAGES)
    assert tables.render_page(text) == text
    displayed_names = {match[2] for match in tables.TABLE_PATTERN.finditer(text)}
    assert {path.stem for path in tables.FIGURES.glob("*.csv")} <= displayed_names


def test_a_partial_run_replaces_only_its_rows(tmp_path, monkeypatch):
    monkeypatch.setattr(tables, "FIGURES", tmp_path)
    header = ["Task", "Pairs", "Score"]
    tables.record_table("scores", header, [("a", 10, 0.9), ("a", 20, 0.8)], key_count=2)
    tables.record_table("scores", header, [("a", 10, 0.7, "a note"), ("b", 10)], key_count=2)
    tables.record_table("scores", header, [("a", 20, 0.1)], key_count=2, store=False)
    rows = tables.render_table("scores").splitlines()[2:]
    assert rows == ["| a | 10 | 0.7 |", "| a | 20 | 0.8 |", "| b | 10 |  |"]


def test_a_speed_up_excludes_more_accurate_peers_and_other_hosts():
    records = [
        dict(zip([*HEADER, "Host"], line.split(","), strict=True))
        for line in (
            "sir,1000,fmpe,0,0.8,,20,other",
            "sir,1000,twistflow,0,0.5,,5,local",
            "sir,1000,twistflow,1,0.7,,15,local",
            "sir,1000,nsf,0,0.7,,50,local",
            "sir,1000,coupling,0,0.55,,30,local",
        )
    ]
    row = compare_contenders(records, "1000 C2ST")[0]
    assert (row["twistflow"], row["FMPE"], row["Speed-up"]) == ("0.600 (10)", "0.800", "5.0 (NSF)")
