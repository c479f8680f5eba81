import pytest

from tidegate._sizes import parse_size


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ("350MB", 350_000_000),
        ("1.5GiB", 3 << 29),
        (" 2 gb ", 2 * 10**9),
        ("512Mi", 1 << 29),
        (7, 7),
    ],
)
def test_sizes_are_read(text, size):
    assert parse_size(text, "size") == size


@pytest.mark.parametrize("text", ["", "MB", "1,5GB", "-1MB", "3 parsecs", True, float("nan"), 1e30])
def test_what_is_no_size_is_refused(text):
    with pytest.raises(ValueError, match="is not a size"):
        parse_size(text, "size")
