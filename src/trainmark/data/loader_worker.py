"""A process that decodes its rows of each batch. The loader starts it."""

import contextlib
import sys
from multiprocessing.connection import Connection
from pathlib import Path

from PIL import UnidentifiedImageError

from trainmark.data.augment import random_crop
from trainmark.data.decode import MAX_FILE_BYTES, Decoder, Pixels
from trainmark.data.index import Index
from trainmark.data.ring import Reply, Setup, Task, map_ring
from trainmark.spec.lifeline import die_with_parent


def _fill(batch: Pixels, task: Task, index: Index, decoder: Decoder) -> Reply:
    for row, image in enumerate(task.images, task.first_row):
        file = index.file(image)
        try:
            if file.stat().st_size > MAX_FILE_BYTES:
                raise ValueError(f"it is over the limit of {MAX_FILE_BYTES >> 20} MiB")
            pixels = decoder.decode(file.read_bytes())
        except Exception as error:  # Pillow's plugins raise many kinds
            reason = "it is in no known image format" if isinstance(error, UnidentifiedImageError) else error
            return Reply(decoder.fallbacks, f"Cannot decode {file}: {reason}")
        height, width, _ = pixels.shape
        decoder.crop_into(batch[row], pixels, random_crop(width, height, task.first_seed + row))
    return Reply(decoder.fallbacks)


def _serve(loader: Connection) -> None:
    setup: Setup = loader.recv()
    index = Index(Path(setup.index_path), Path(setup.root))
    decoder = Decoder(setup.decoder)
    ring = map_ring(setup.ring_descriptor, setup.ring_shape)
    while True:
        task: Task = loader.recv()
        loader.send(_fill(ring[task.slot], task, index, decoder))


if __name__ == "__main__":
    die_with_parent()
    with contextlib.suppress(EOFError, ConnectionError):
        _serve(Connection(int(sys.argv[1])))
