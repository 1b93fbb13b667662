"""Progress goes to stderr, as a bar or as a few lines."""

import sys
import types

from vit_jax import meter


def test_a_terminal_gets_a_bar(monkeypatch, capsys):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    with meter.counting(7, "photos") as advance:
        advance(3)
    printed = capsys.readouterr()
    assert "0/7" in printed.err and "photos" in printed.err and not printed.out


def test_a_log_gets_ever_fewer_lines_and_none_from_a_quick_job(monkeypatch, caplog):
    clock = types.SimpleNamespace(now=0, monotonic=lambda: clock.now)
    monkeypatch.setattr(meter, "time", clock)
    monkeypatch.setattr(meter, "is_watched", lambda: False)
    caplog.set_level("INFO", "vit_jax")
    with meter.counting(10, "photos") as advance:
        advance(10)
    assert not caplog.messages
    with meter.counting(1995, "photos") as advance:
        for _ in range(210):  # The last batches are padding.
            clock.now += 1
            advance(10)
    assert " ".join(line.split()[0] for line in caplog.messages[:-1]) == "20 60 140 300 620 1,220 1,820"
    assert caplog.messages[0] == "20 of 1,995 photos, about 03:17 left."
    assert caplog.messages[-1] == "1,995 of 1,995 photos, in 03:20."

    caplog.clear()
    with meter.counting(100, "photos") as advance:
        for seconds in (60, 5):  # The first batch compiles, and says nothing of the pace.
            clock.now += seconds
            advance(10)
    assert caplog.messages == ["10 of 100 photos.", "20 of 100 photos, about 00:40 left."]

    caplog.clear()
    with meter.counting(19, "photos") as advance:
        for seconds in (1.5, 1, 1):  # After the second batch, less than a second is left.
            clock.now += seconds
            advance(8)
    assert caplog.messages == ["19 of 19 photos, in 00:03."]
