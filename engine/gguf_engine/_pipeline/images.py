"""A few bytes of an image can claim gigabytes of pixels, which llama.cpp would allocate."""

import base64
import io

from gguf_engine._errors import invalid

MAX_PIXELS = 50_000_000

_FORMATS = ("PNG", "JPEG", "GIF", "BMP", "PPM", "PSD", "TGA", "WEBP")


def check_image(url: str) -> None:
    """Reads the header alone."""
    from PIL import Image

    try:
        data = base64.b64decode(url.partition(",")[2] + "==")
        with Image.open(io.BytesIO(data), formats=_FORMATS) as image:
            if image.width * image.height <= MAX_PIXELS:
                return
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        pass
    except (OSError, ValueError):
        raise invalid("messages", f"An image in `messages` cannot be read as {', '.join(_FORMATS)}.") from None
    raise invalid("messages", f"An image in `messages` has more than {MAX_PIXELS:,} pixels.")
