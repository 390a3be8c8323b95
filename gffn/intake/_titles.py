"""The column titles that say which end of an edge is which, in tables and in files."""

ONTOLOGY = ("child", "parent")
"""A child feeds its parent."""
ENDS = [("source", "target"), ("from", "to"), ONTOLOGY, ("src", "dst"), ("pre", "post")]


def as_title(label: object) -> str:
    """The spelling of `ENDS`. `numpy.savetxt` writes a `#` before the header."""
    return str(label).lstrip("# ").strip().lower()
