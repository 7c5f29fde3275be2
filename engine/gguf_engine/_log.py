import logging


def log() -> logging.Logger:
    """Our logger, or uvicorn's where the host has set up no logging and ours would not be seen."""
    ours = logging.getLogger("gguf_engine")
    return ours if ours.hasHandlers() else logging.getLogger("uvicorn.error")
