"""One line, naming the extra, for a feature whose packages are not installed."""

from collections.abc import Iterator
from contextlib import contextmanager

_OWN_PACKAGES = ("asgi_recorder", "gguf_engine")


class MissingExtra(ImportError):
    pass


@contextmanager
def needs_extra(extra: str, feature: str) -> Iterator[None]:
    """Wrap the imports of an optional feature in this."""
    try:
        yield
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] in _OWN_PACKAGES:
            raise
        raise MissingExtra(f"{feature} needs the [{extra}] extra: pip install 'asgi-recorder[{extra}]'") from None
