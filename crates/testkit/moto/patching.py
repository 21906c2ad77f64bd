"""The helper with which the test harness replaces moto's methods."""

from collections.abc import Callable
from typing import Any

Patch = Callable[..., Any]


def around(owner: type, name: str) -> Callable[[Patch], None]:
    """Puts a function in a method's place. It gets the original first."""

    def install(patch: Patch) -> None:
        original = getattr(owner, name)
        setattr(owner, name, lambda *arguments, **named: patch(original, *arguments, **named))

    return install
