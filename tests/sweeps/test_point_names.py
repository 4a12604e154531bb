"""Properties of a grid's points."""

from hypothesis import given
from hypothesis import strategies as st

from tpython.sweeps import file, grid


@given(
    st.dictionaries(
        st.sampled_from("abc"),
        st.lists(st.text(max_size=4), min_size=1, max_size=3, unique=True),
        min_size=1,
    )
)
def test_every_point_has_its_own_safe_name(axes):
    def toml(text):
        return '"' + "".join(f"\\U{ord(char):08x}" for char in text) + '"'

    axes = {key: [v for v in values if "\0" not in v] or ["x"] for key, values in axes.items()}
    lines = [f"{key} = [{', '.join(map(toml, values))}]" for key, values in axes.items()]
    points = file.read(
        "command = 'a.py'\n[grid]\n" + "\n".join(lines), "a.toml", grid.Overrides()
    ).points()
    points = list(points)
    count = 1
    for values in axes.values():
        count *= len(values)
    assert (
        len({point.name for point in points})
        == len({point.options()["args"] for point in points})
        == count
    )
    assert not any("/" in point.name or point.name.startswith((".", "-")) for point in points)
