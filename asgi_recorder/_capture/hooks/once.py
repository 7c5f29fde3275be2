"""A patch of one object, for one call."""

from collections.abc import Callable
from typing import Any


def wrap_once(target: Any, name: str, wrapper: Callable[..., Any]) -> Callable[[], None]:
    """The next call of this object's method goes to `wrapper`, with the method as its first argument.

    The result undoes that, if no call has come.
    """
    original, own = getattr(target, name), vars(target).get(name)

    def unwrap() -> None:
        delattr(target, name) if own is None else setattr(target, name, own)

    def once(*args: Any, **options: Any) -> Any:
        unwrap()
        return wrapper(original, *args, **options)

    setattr(target, name, once)
    return unwrap
