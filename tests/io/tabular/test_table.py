"""Tables in the forms that people and spreadsheets save."""

import numpy as np
import pandas as pd
import pytest

from twistflow import InputError
from twistflow.io.reading import ColumnSelection, read_pairs

X, Y = np.array([[1.5, -2.0], [0.25, 3.0], [7.0, 1e-3]]), np.array([[0.5], [1.25], [-4.0]])
CLEAN_CSV = "a,b,c\n1.5,-2,0.5\n0.25,3,1.25\n7,1e-3,-4\n"


@pytest.mark.parametrize(
    "text",
    [
        CLEAN_CSV,
        CLEAN_CSV.replace(",", " "),
        "# run 7\n" + CLEAN_CSV.replace("0.25", '# was 0.3, "roughly\n0.25') + "# end\n",
        "# a b c\n1.5 -2 0.5  # first\n0.25\t3 1.25\n7 1D-3 -4\n",
        '"a" "b" "c"\n"1" 1.5 -2 0.5\n"2" 0.25 3 1.25\n"3" 7 0.001 -4\n',
        '"a","b","c"\n"1",1.5,-2,0.5\n"2",0.25,3,1.25\n"3",7,0.001,-4\n',
        "id,a,b,c\n#1,1.5,-2,0.5\n#2,0.25,3,1.25\n#3,7,1e-3,-4\n",
        CLEAN_CSV.replace("-2", "(2)").replace("-4", "−4"),
        "```csv\n" + CLEAN_CSV + "```\n",
        CLEAN_CSV.replace(",", "\t"),
        CLEAN_CSV.replace(",", ";").replace(".", ","),
        "\ufeff" + CLEAN_CSV.replace("\n", "\r\n"),
        CLEAN_CSV.replace("\n", "\n\n,,\n"),
        "Runs of 3 May, second batch\n\n" + CLEAN_CSV,
        CLEAN_CSV.replace("a,b,c", '"A [m]", B ,C (s)'),
    ],
)
def test_table_variants_give_the_same_pairs(tmp_path, text):
    (tmp_path / "t.csv").write_bytes(text.encode())
    data = read_pairs([tmp_path / "t.csv"], ColumnSelection(["a", "b"], ["c"]))
    assert np.array_equal(data.x, X)
    assert np.array_equal(data.y, Y)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN_CSV.replace(".", ","), "line 2: 5 cells under a header of 3"),
        ("a;b;c\n1,500;2;3\n", "decimals or thousands"),
        (CLEAN_CSV + "about 3,1,2\n", "line 5: 'about 3' in column 'a'"),
        (CLEAN_CSV + "3,1\n", "line 5: 2 cells"),
        (CLEAN_CSV.replace("b", "a"), "more than one column 'a'"),
        (CLEAN_CSV.replace("b", "d"), "no column 'b'; it holds a, d, c"),
        ("a;b;c\n0,5;0.25;3\n", "decimals or thousands"),
        ("a,b,c\n1 m,2,3\n4 km,5,6\n", "'4 km' in column 'a' is not in the column's unit, m"),
        ("a,b,c\n12%,2,3\n", "fraction of 1 or of 100"),
        ('a,b,c,d\n1,2,3,"open\n4,5,6,shut\n', "line 2: a quotation mark"),
    ],
)
def test_ambiguous_table_error_names_the_cause(tmp_path, text, message):
    (tmp_path / "t.csv").write_text(text)
    with pytest.raises(InputError, match=message):
        read_pairs([tmp_path / "t.csv"], ColumnSelection(["a", "b"], ["c"]))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "cp1252"])
def test_names_and_units_survive_each_encoding(tmp_path, encoding):
    text = CLEAN_CSV.replace("a,b", "Höhe [µm],durée [°C]")
    (tmp_path / "t.csv").write_bytes(text.encode(encoding))
    labels = read_pairs(
        [tmp_path / "t.csv"], ColumnSelection(["höhe:durée"], ["c"])
    ).description.labels
    assert (labels["x_names"], labels["x_units"]) == (["Höhe", "durée"], ["µm", "°C"])


@pytest.mark.parametrize(
    ("text", "note"),
    [
        (
            "id,a,b,c\np,1.5,-2,0.5\nq,0.25,3,1.25\nMax,7,1e-3,-4\nMean,2.9,0.3,-0.8\n".replace(
                "Max", "r"
            )
            + "SD,3,2,2\n",
            "skipped the footer row",
        ),
        (CLEAN_CSV + "Total,1.001,-2.25\n", "line 5: skipped the footer row 'Total'"),
        (CLEAN_CSV + "8.75,1.001,-2.25\n", "line 5: skipped the footer row"),
        (CLEAN_CSV.replace("c\n", "c\nm,-,1/s\n"), "line 2: read this row as the columns' units"),
        ("a,b,c\n1.5 kg,-2,0.5\n0.25 kg,3,1.25\n7 kg,1e-3,-4\n", "read 'kg'"),
    ],
)
def test_footers_and_units_are_skipped_with_a_warning(tmp_path, text, note):
    (tmp_path / "t.csv").write_text(text)
    with pytest.warns(UserWarning, match=note):
        data = read_pairs([tmp_path / "t.csv"], ColumnSelection(["a", "b"], ["c"]))
    assert np.array_equal(np.hstack([data.x, data.y]), np.hstack([X, Y]))


def test_last_subject_named_max_is_not_a_footer(tmp_path):
    (tmp_path / "t.csv").write_text("id,a,b\nEva,1,2\nMax,3,4\n")
    assert read_pairs([tmp_path / "t.csv"], ColumnSelection(["a"], ["b"])).x.tolist() == [[1], [3]]


@pytest.mark.filterwarnings("ignore:.*read with a thousands separator")
@pytest.mark.parametrize(
    ("row", "value"),
    [("1,500;0,25", 1.5), ("1,500;0.25", 1500), ("1.500;0,25", 1500), ("1.500;2", 1.5)],
)
def test_decimal_mark_is_chosen_per_file(tmp_path, row, value):
    (tmp_path / "t.csv").write_text(f"a;b\n{row}\n")
    assert read_pairs([tmp_path / "t.csv"], ColumnSelection(["a"], ["b"])).x.item() == value


def test_headerless_tables_get_default_names(tmp_path):
    np.savetxt(tmp_path / "both.txt", np.hstack([X, Y]), header="made by a script")
    pd.DataFrame(X).to_csv(tmp_path / "x.csv")
    np.savetxt(tmp_path / "y.csv", Y)
    for data in (
        read_pairs([tmp_path / "both.txt"], ColumnSelection(["V1:V2"], ["V3"])),
        read_pairs([tmp_path / "x.csv", tmp_path / "y.csv"]),
    ):
        assert np.array_equal(np.hstack([data.x, data.y]), np.hstack([X, Y]))


@pytest.mark.parametrize("units", [["m", "kg", "1/s"], ["", "", "counts"]])
def test_unit_row_is_not_the_header_when_no_names_are_given(tmp_path, units):
    row = ",".join(unit or "-" for unit in units)
    (path := tmp_path / "t.csv").write_text("Run 7,,\n" + CLEAN_CSV.replace("c\n", f"c\n{row}\n"))
    with pytest.warns(UserWarning, match="line 3: read this row as the columns' units"):
        data = read_pairs([path, path])
    assert np.array_equal(data.x, np.hstack([X, Y]))
    labels = data.description.labels
    assert (labels["x_names"], labels["x_units"]) == (["a", "b", "c"], units)


def test_names_that_resemble_units_stay_names_below_a_title(tmp_path):
    (path := tmp_path / "t.csv").write_text("Pendulum,,\n" + CLEAN_CSV.replace("a,b,c", "m,g,l"))
    assert read_pairs([path, path]).description.labels["x_names"] == ["m", "g", "l"]
