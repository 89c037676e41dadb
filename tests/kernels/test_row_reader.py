import pytest
import torch

from strata_kernels.row_reader import RowReader

OFFSET, ROWS, ROW_BYTES = 37, 500, 90


@pytest.fixture
def table(tmp_path):
    rows = torch.randint(256, (ROWS, ROW_BYTES), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    (tmp_path / "table").write_bytes(bytes(OFFSET) + rows.numpy().tobytes())
    return rows, RowReader(tmp_path / "table", OFFSET, ROWS, ROW_BYTES)


@pytest.mark.parametrize("count", [1, 65, 20001])
def test_rows_arrive_in_the_order_asked(table, count):
    rows, reader = table
    ids = torch.randint(ROWS, (count,), generator=torch.Generator().manual_seed(1))
    out = torch.zeros(count + 1, ROW_BYTES, dtype=torch.uint8)

    reader.read(ids, out)

    assert torch.equal(out[:-1], rows[ids])
    assert not out[-1].any()


def test_a_truncated_file_and_a_row_outside_the_table_are_errors(table, tmp_path):
    out = torch.zeros(ROW_BYTES, dtype=torch.uint8)
    with pytest.raises(IndexError):
        table[1].read(torch.tensor([ROWS]), out)
    (tmp_path / "table").write_bytes(bytes(100))
    with pytest.raises(OSError, match="table"):
        table[1].read(torch.tensor([ROWS - 1]), out)
