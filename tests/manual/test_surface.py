"""What programs may rely on. After a release, lines of the golden file may only gain."""

from support import ROOT
from surface import describe, public

# Python and PyTorch say what these are.
INHERITED = "__", "extra_repr"


def test_the_public_surface_is_as_pinned():
    """`python tests/surface.py > tests/golden/surface.txt` pins it anew."""
    assert list(describe()) == (ROOT / "tests/golden/surface.txt").read_text().splitlines()


def test_every_public_name_has_a_docstring():
    bare = [path for path, it in public() if it and not it.__doc__ and not path.endswith(INHERITED)]
    assert bare == []
