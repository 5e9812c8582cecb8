import pytest

from rimuru.utils.units import GIB, MIB, format_size, parse_size


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ("24GiB", 24 * GIB),
        ("24G", 24 * GIB),
        ("24GB", 24 * 10**9),
        (" 1.5 gib\r\n", 3 * GIB // 2),
        ("512MiB", 512 * MIB),
        ("1TiB", 1024 * GIB),
        ("2kb", 2000),
        ("100B", 100),
    ],
)
def test_sizes_are_read_as_people_write_them(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize("text", ["", "24", "GiB", "-1GiB", "1e3GiB", "nanGiB", "1,5GiB", "9" * 5000 + "B"])
def test_anything_else_is_refused_with_an_example(text):
    with pytest.raises(ValueError, match="such as 512MiB"):
        parse_size(text)


@pytest.mark.parametrize(
    ("size", "text"), [(0, "0 B"), (1536, "1.50 KiB"), (9 * MIB, "9.00 MiB"), (-2 * GIB, "-2.00 GiB")]
)
def test_sizes_are_shown_in_the_largest_unit(size, text):
    assert format_size(size) == text
