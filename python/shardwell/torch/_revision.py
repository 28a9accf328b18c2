"""Says in one comparison that no table's module, weight or binding has been changed.

Plans and steps are made from those. After a change, each looks for whether it was one of its own.
"""

from collections.abc import Callable
from typing import Any

from .. import _native

_latest = object()


def note_change() -> None:
    global _latest
    _latest = object()


class Watch:
    """Holds what `look` saw in some objects. It looks again only after some change."""

    def __init__(self, look: Callable[[Any], list[Any]], objects: Any) -> None:
        self._look, self._revision, self._seen = look, _latest, look(objects)

    def is_current(self, objects: Any) -> bool:
        if (revision := _latest) is not self._revision:
            if not _native.are_same(self._look(objects), self._seen):
                return False
            self._revision = revision
        return True
