"""Shrinking an image, so that it costs less to decode."""

import io

from PIL import Image

from trainmark.data.decode import decode_with_pillow
from trainmark.data.jpeg import resize_comment

# Decoding time follows the bytes. A baseline JPEG also lets the loader stop below its crop.
_ENCODING = {"quality": 90, "subsampling": "4:2:0", "progressive": False}


def resized(content: bytes, max_side: int) -> tuple[bytes, int, int]:
    """A JPEG whose longer side is `max_side`, and its size. Like the loaders, it ignores EXIF."""
    image = decode_with_pillow(content)
    width, height = (max(1, round(side * max_side / max(image.size))) for side in image.size)
    encoded = io.BytesIO()
    small = image.resize((width, height), Image.Resampling.BICUBIC, reducing_gap=3)
    small.save(encoded, "JPEG", comment=resize_comment(max_side), **_ENCODING)
    return encoded.getvalue(), width, height


def likely_bytes(max_side: int) -> int:
    """Twice what a photo takes on average."""
    return max_side**2 // 2
