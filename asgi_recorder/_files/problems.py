"""Why a file cannot be read."""


class BadFile(ValueError):
    """Its text is a sentence for the user."""


def cannot_copy(error: Exception) -> BadFile:
    cause = str(getattr(error, "strerror", None) or error).rstrip(".")
    return BadFile(f"A temporary copy of the records cannot be written: {cause}. TMPDIR says where it goes.")
