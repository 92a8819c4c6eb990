import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpustream.units import format_duration, microseconds, parse_duration, parse_size


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("100ms", 0.1), ("1.5s", 1.5), ("1h30m", 5400), ("2 min", 120), ("1d 1s", 86401), ("0", 0)],
)
def test_durations(text, seconds):
    assert parse_duration(text) == seconds


@pytest.mark.parametrize("text", ["", "3", "0.5", "-1s", "1x", "s", "1s2", "1,5s", "1e3s", "9999d"])
def test_bad_durations(text):
    with pytest.raises(ValueError, match="duration"):
        parse_duration(text)


@given(st.integers(0, 10**11))
def test_durations_round_trip(milliseconds):
    assert microseconds(parse_duration(format_duration(milliseconds / 1000))) == milliseconds * 1000


@given(st.text("0123456789.msdhKiB -"))
def test_any_text_is_parsed_or_refused(text):
    for parse in (parse_duration, parse_size):
        try:
            assert parse(text) >= 0
        except ValueError as error:
            assert "duration" in str(error) or "size" in str(error)


def test_sizes():
    sizes = [parse_size(text) for text in ("1B", "1kB", "1KiB", "1.5 MB", "64Mi", "1GiB")]
    assert sizes == [1, 1000, 1024, 1_500_000, 2**26, 2**30]
    with pytest.raises(ValueError, match="unit"):
        parse_size("1024")
