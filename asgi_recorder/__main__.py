"""The `asgi-recorder` command."""

import sys

from asgi_recorder._common.extras import MissingExtra, needs_extra


def main() -> None:
    try:
        with needs_extra("cli", "asgi-recorder"):
            import click  # noqa: F401
            import httpx2  # noqa: F401

            from asgi_recorder._cli.main import run

            run()
    except MissingExtra as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
