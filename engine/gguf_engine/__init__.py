"""An OpenAI-compatible server for GGUF models, as an ASGI app."""

from typing import TYPE_CHECKING

from gguf_engine._errors import ModelError

if TYPE_CHECKING:
    from gguf_engine._app import create_app
else:

    def __getattr__(name):
        # Imported on first use, so that the command can name a missing extra without a traceback.
        if name != "create_app":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from asgi_recorder._common.extras import needs_extra

        with needs_extra("engine", "gguf_engine"):
            from gguf_engine._app import create_app
        return create_app


__all__ = ["ModelError", "create_app"]
