"""What the log keeps of progress bars and colours."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tpython.process.log import Collapser


def collapsed(chunks):
    collapser = Collapser()
    return b"".join(collapser.feed(chunk, 0) for chunk in chunks) + collapser.drain()


@given(st.lists(st.binary(max_size=30).map(lambda raw: raw.translate(None, b"\r\x1b"))))
def test_the_log_changes_nothing_but_redraws(chunks):
    assert collapsed(chunks) == b"".join(chunks)


@pytest.mark.parametrize(
    ("output", "logged"),
    [
        (b"a\r\nb\r\n", b"a\nb\n"),
        (b"\r1%\r50%\r100%\ndone\n", b"100%\ndone\n"),
        (b"1%\r2%\r\x1b[Kwarning\n3%\r", b"warning\n3%\n"),
        (b"\router 1\n\rinner 1\x1b[A\n\rinner 2\x1b[A\router 2\n\n", b"outer 2\ninner 2\n"),
    ],
)
def test_redraws_are_logged_in_their_last_form_however_they_are_cut(output, logged):
    assert collapsed([output]).rstrip() == logged.rstrip()
    # A first line may be out before anything shows that the cursor is going to come back to it.
    bytewise = collapsed([output[at : at + 1] for at in range(len(output))])
    assert bytewise.removeprefix(b"outer 1\n").rstrip() == logged.rstrip()


def test_lines_printed_above_a_live_display_are_logged_at_once():
    collapser, erase = Collapser(), b"\r\x1b[2K\x1b[1A\x1b[2K"
    collapser.feed(b"bar 1\nloss 1" + erase + b"bar 2\nloss 2", 0)
    assert collapser.feed(erase + b"a warning\nbar 3\nloss 3", 0) == b"a warning\n"
    assert collapser.drain() == b"bar 3\nloss 3\n"


def test_a_print_that_a_live_display_erases_is_still_logged():
    erase = b"\r\x1b[2K\x1b[1A\x1b[2K"
    frames = [b"bar %d\nloss %d" % (step, step) for step in range(5)]
    frames[2] += b"first print\n"
    frames[3] += b"second print\n"
    logged = collapsed([frames[0], *(erase + frame for frame in frames[1:])])
    assert logged.removeprefix(b"bar 0\n") == frames[2] + frames[3] + frames[4] + b"\n"


def test_a_display_that_ends_its_lines_is_still_collapsed():
    frames = [b"bar %d\nloss %d\n" % (step, step) for step in range(5)]
    assert collapsed([b"\x1b[2A".join(frames)]) == frames[4]


def test_a_bar_that_ends_as_its_snapshot_is_logged_once():
    collapser = Collapser()
    assert collapser.feed(b"\r0%\r100%", 0) + collapser.tick(1) == b"100%\n"
    assert collapser.feed(b"\r100%\ndone\n100%\n", 1) == b"done\n100%\n"


@pytest.mark.parametrize("size", [1, 3, 100])
def test_only_a_terminals_colours_are_left_out_of_the_log(size):
    output = b"\x1b[1;38;5;56mINFO\x1b[0m saved\n"
    chunks = [output[at : at + size] for at in range(0, len(output), size)]
    collapser = Collapser(terminal=True)
    assert b"".join(collapser.feed(chunk, 0) for chunk in chunks) == b"INFO saved\n"
    assert collapsed(chunks) == output
