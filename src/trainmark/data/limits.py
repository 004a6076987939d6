"""What a data set may hold. docs/data.md states these."""

MAX_IMAGES = 50_000_000
MAX_CLASSES = 100_000
MAX_PIXELS = 150_000_000
MAX_FILE_BYTES = 2**29
TOO_LARGE = f"it is over the limit of {MAX_FILE_BYTES >> 20} MiB"


class BadImage(Exception):
    """An image cannot be read or decoded. The text says why, as a clause to follow its name."""


def check_pixels(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise BadImage(f"its {width:,} x {height:,} pixels are over the limit of {MAX_PIXELS:,}")
