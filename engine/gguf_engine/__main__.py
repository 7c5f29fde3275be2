import sys

from asgi_recorder._common.extras import MissingExtra, needs_extra


def main() -> None:
    try:
        with needs_extra("engine", "gguf-engine"):
            from gguf_engine._cli import cli
    except MissingExtra as error:
        sys.exit(str(error))
    cli(prog_name="gguf-engine")


if __name__ == "__main__":
    main()
