"""From a file's bytes to a cropped, resized uint8 image. Like the reference pipelines, it ignores EXIF."""

import io
import warnings

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from trainmark.data.augment import Crop

# Compiled packages, which a vendor's container may lack.
try:
    import simplejpeg
except ImportError:
    simplejpeg = None  # type: ignore[assignment, unused-ignore]
try:
    import cykooz_resizer
except ImportError:
    cykooz_resizer = None  # type: ignore[assignment, unused-ignore]

Pixels = NDArray[np.uint8]

MAX_PIXELS = 150_000_000
MAX_FILE_BYTES = 2**29


def available_decoders() -> list[str]:
    """Fastest first."""
    return ["simplejpeg", "pillow"] if simplejpeg else ["pillow"]


def resizer_for(decoder: str) -> str:
    return "cykooz.resizer" if cykooz_resizer and decoder != "pillow" else "pillow"


class Decoder:
    def __init__(self, name: str) -> None:
        self._name = name
        self._resizer = cykooz_resizer.Resizer() if resizer_for(name) != "pillow" else None
        self.fallbacks = 0

    def decode(self, content: bytes) -> Pixels:
        """RGB, as height x width x 3."""
        if self._name == "simplejpeg":
            if (pixels := _decode_plain_jpeg(content)) is not None:
                return pixels
            self.fallbacks += 1
        with warnings.catch_warnings(action="ignore"), Image.open(io.BytesIO(content)) as image:
            _check_size(*image.size)
            return np.asarray(image.convert("RGB"))

    def crop_into(self, target: Pixels, pixels: Pixels, crop: Crop) -> None:
        """Resizes with the antialiased bilinear filter."""
        part = pixels[crop.top : crop.top + crop.height, crop.left : crop.left + crop.width]
        height, width, _ = target.shape
        if self._resizer:
            rgb = cykooz_resizer.PixelType.U8x3
            result = cykooz_resizer.ImageData(width, height, rgb)
            bilinear = cykooz_resizer.ResizeAlg.convolution(cykooz_resizer.FilterType.bilinear)
            source = cykooz_resizer.ImageData(crop.width, crop.height, rgb, part.tobytes())
            self._resizer.resize(source, result, cykooz_resizer.ResizeOptions(bilinear))
            resized = np.frombuffer(result.get_buffer(), np.uint8).reshape(target.shape)
        else:
            resized = np.asarray(Image.fromarray(part).resize((width, height), Image.Resampling.BILINEAR))
        if crop.flip:
            for channel in range(3):  # long inner loops: several times faster than reversing whole pixels
                target[:, :, channel] = resized[:, ::-1, channel]
        else:
            target[:] = resized


def _decode_plain_jpeg(content: bytes) -> Pixels | None:
    """None for what Pillow must judge: other formats, CMYK, and anything libjpeg complains of."""
    try:
        height, width, colorspace, _ = simplejpeg.decode_jpeg_header(content)
        if colorspace in ("CMYK", "YCCK") or width * height > MAX_PIXELS:
            return None
        pixels: Pixels = simplejpeg.decode_jpeg(content)
    except (ValueError, KeyError):  # KeyError: a subsampling that it has no name for
        return None
    return pixels


def _check_size(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise ValueError(f"its {width} x {height} pixels are over the limit of {MAX_PIXELS:,}")
