"""A cache whose size is bounded."""

from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

Value = TypeVar("Value")


class Recent(Generic[Value]):
    """The values that were last asked for: at most `capacity` of them, but at least one."""

    def __init__(self, capacity: int) -> None:
        self._capacity = max(capacity, 1)
        self._values: dict[Hashable, Value] = {}

    def get(self, key: Hashable, build: Callable[[], Value]) -> Value:
        """Return the value of `key`. Room is made before a new one is built."""
        if (value := self._values.pop(key, None)) is None:
            for old in list(self._values)[: max(len(self._values) + 1 - self._capacity, 0)]:
                self._values.pop(old, None)
            value = build()
        self._values[key] = value
        return value

    def shed(self) -> None:
        """Let go of a value that is so large that there is room for no other."""
        if self._capacity == 1:
            self._values.clear()
