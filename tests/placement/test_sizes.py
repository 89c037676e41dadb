import pytest

from strata_placement.sizes import GIB, MIB, format_size, parse_size


@pytest.mark.parametrize("text", ["12GiB", "12G", "12 GiB", "12gb", " 12Gi ", "12288MiB", "12.0g", "12884901888B"])
def test_spellings_of_one_size(text):
    assert parse_size(text) == 12 * GIB


def test_fractions_and_zero():
    assert (parse_size("11.5GiB"), parse_size(".5M"), parse_size("0")) == (23 * GIB // 2, MIB // 2, 0)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("12", "no unit"),
        ("", "not a size"),
        ("-1G", "not a size"),
        ("1,5G", "ambiguous"),
        ("1.500MiB", "Write 1500"),
        ("9999T", "largest"),
    ],
)
def test_refusals_name_the_cause(text, cause):
    with pytest.raises(ValueError, match=cause):
        parse_size(text)


def test_formatting():
    assert [format_size(size) for size in (2048, 1500 * MIB, 24 * GIB)] == ["2 KiB", "1,500 MiB", "24.0 GiB"]
