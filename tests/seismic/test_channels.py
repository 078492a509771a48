"""Tables of well logs, as people save them."""

import pytest

from twistflow.errors import InputError
from twistflow.seismic.channels import read_logs
from twistflow.seismic.survey import Survey

SURVEY = Survey((24, 40), 25.0, 7.5, source_count=2, wells=(250, 500))


def read_text(text, tmp_path):
    (tmp_path / "logs.csv").write_text(text)
    return read_logs(tmp_path / "logs.csv", SURVEY)


@pytest.mark.parametrize(
    "text",
    [
        "100,2000.5,1800.5\n125,,2100\n",
        'Depth,A,B\n100,"2,000.5","1,800.5"\n125,,"2,100"\n',
        "depth [m];A [m/s];B [m/s];Remarks\n100;2000,5;1800,5;checked\n125;;2100;washout\n",
    ],
)
def test_logs_are_read_into_their_cells(text, tmp_path):
    channel = read_text(text, tmp_path)
    assert channel[4:6, [10, 20]].tolist() == [[2000.5, 1800.5], [0, 2100]]
    assert (channel > 0).sum() == 3


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("depth,A,B\n100,2000,1800\n,2100,1900\n", "row 2 .* no depth"),
        ("depth (ft),A,B\n100,2000,1800\n", "is in ft"),
        ("depth,A [us/m],B\n100,400,1800\n", "is in us/m"),
        ("depth,A,B\n100,-999.25,1800\n", "velocity of -999.25"),
        ("A,B,depth\n2000,1800,100\n", "first column must be the depth"),
    ],
)
def test_logs_that_would_be_misread_are_refused(text, message, tmp_path):
    with pytest.raises(InputError, match=message):
        read_text(text, tmp_path)
