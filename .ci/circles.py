"""Fails if the top-level modules of any crate import one another in a circle."""

import graphlib
import re
import sys
from collections.abc import Iterator
from pathlib import Path

COMMENT_OR_TESTS = re.compile(r"//.*|#\[cfg\(test\)\]\nmod tests \{(?s:.*)")
PATH = re.compile(r"\b(crate|super(?:::super)*)::(\w+|\{[^;]*\})")


def names(text: str) -> list[str]:
    """The first segment of each path in `a` or in `{a::{b, c}, d}`."""
    inner = text.removeprefix("{")
    while (flat := re.sub(r"\{[^{}]*\}", "", inner)) != inner:
        inner = flat
    return re.findall(r"(?:^|,)\s*(\w+)", inner)


def imports(source: Path) -> Iterator[tuple[str, str]]:
    """Pairs of a top-level module, and one that it uses."""
    root = COMMENT_OR_TESTS.sub("", (source / "lib.rs").read_text())
    modules = set(re.findall(r"\bmod (\w+);", root))
    # What the crate's root passes on counts as the module that it comes from.
    homes = {
        name: home
        for home, items in re.findall(
            r"(?m)^(?:pub\S* )?use (?:crate::|self::)?(\w+)::([^;]+);", root
        )
        for name in re.findall(r"\w+", items)
    } | {module: module for module in modules}
    for file in source.rglob("*.rs"):
        parts = [part for part in file.relative_to(source).with_suffix("").parts if part != "mod"]
        for start, used in PATH.findall(COMMENT_OR_TESTS.sub("", file.read_text())):
            if parts[0] in modules and (start == "crate" or start.count("super") == len(parts)):
                others = {homes.get(name, "") for name in names(used)} & modules - {parts[0]}
                yield from ((parts[0], other) for other in others)


def circles(crates: Path) -> Iterator[str]:
    for root in sorted(crates.glob("*/src/lib.rs")):
        graph: graphlib.TopologicalSorter[str] = graphlib.TopologicalSorter()
        for module, used in sorted(imports(root.parent)):
            graph.add(module, used)
        try:
            graph.prepare()
        except graphlib.CycleError as error:
            yield f"{root.parent}: {' uses '.join(reversed(error.args[1]))}"


if __name__ == "__main__":
    sys.exit("\n".join(circles(Path("crates"))) or None)
