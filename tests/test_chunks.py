import torch

from twistflow.chunks import CHUNK_VALUE_COUNTS, get_chunk_size, make_chunks


def test_chunks_cover_each_row_once_within_the_value_count():
    rows = range(100_000)
    chunks = [rows[chunk] for chunk in make_chunks(len(rows), 37)]
    assert [row for chunk in chunks for row in chunk] == list(rows)
    assert 37 * max(map(len, chunks)) <= CHUNK_VALUE_COUNTS["cpu"]


def test_a_chunk_has_at_least_one_row_and_is_larger_on_a_gpu():
    assert get_chunk_size(2**40) == 1
    assert get_chunk_size(100, torch.device("cuda")) > get_chunk_size(100)
