import io
import sys

import pytest

from gpt2lab.measure.progress import with_progress


def drawn(stream, monkeypatch, shown=True, name="stderr"):
    monkeypatch.setattr(sys, name, stream)
    assert list(with_progress([1, 2, 3], "counting", shown)) == [1, 2, 3]
    return stream.getvalue()


class Terminal(io.StringIO):
    def isatty(self):
        return True


def test_a_bar_is_drawn_on_a_terminal_and_not_in_a_file(monkeypatch):
    assert "counting" in drawn(Terminal(), monkeypatch)
    assert drawn(Terminal(), monkeypatch, shown=False) == drawn(io.StringIO(), monkeypatch) == ""


def test_a_bar_is_drawn_in_a_notebook_unless_the_cell_redirects_it(monkeypatch):
    class Cell(io.StringIO):
        pass

    monkeypatch.setattr(pytest.importorskip("ipykernel.iostream"), "OutStream", Cell)
    assert "counting" in drawn(Cell(), monkeypatch, name="stdout")
    assert drawn(io.StringIO(), monkeypatch, name="stdout") == ""
