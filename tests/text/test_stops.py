from hypothesis import given
from hypothesis import strategies as st

from rimuru.text.stops import StopScanner


@given(
    pieces=st.lists(st.text("abc", max_size=4), max_size=8),
    stops=st.lists(st.text("abc", min_size=1, max_size=4), max_size=3),
)
def test_text_is_shown_as_soon_as_it_is_safe_however_it_is_cut(pieces, stops):
    scanner, seen, shown = StopScanner(stops), "", ""
    for piece in pieces:
        shown += scanner.add(piece)
        for character in piece:
            seen += character
            if ended := [stop for stop in stops if seen.endswith(stop)]:
                assert scanner.found == max(ended, key=len)
                assert shown + scanner.found == seen
                return
        risky = [
            stop[:length] for stop in stops for length in range(len(stop)) if seen.endswith(stop[:length])
        ]
        assert scanner.found is None
        assert scanner.held == max(risky, key=len, default="")
        assert shown + scanner.held == seen


def test_a_place_where_a_stop_cannot_start_is_tried_once():
    tries = []

    class Stop(str):
        def startswith(self, text):
            tries.append(text)
            return super().startswith(text)

    scanner = StopScanner(["a" * 300 + "b", Stop("aac" + "a" * 300)])
    assert "".join(scanner.add("a") for _ in range(400)) == "a" * 100
    assert len(tries) <= 2 * 400
