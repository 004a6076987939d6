"""The generated sample set beside real photos: file size, pixels and decoding time, in turns on one core.

Exits 1 if a ratio is off by more than 20 %.
"""

import argparse
import statistics
import sys
import time
from pathlib import Path

from trainmark.data.decode import Decoder, available_decoders
from trainmark.data.index import scan_class_folders
from trainmark.data.sample import ensure_sample


def contents(folder: Path) -> list[bytes]:
    listing = scan_class_folders(folder)
    return [(listing.root / name.decode()).read_bytes() for name in listing.names[:2000]]


def decoding_ms(decoder: Decoder, files: list[bytes]) -> float:
    began = time.process_time()
    for content in files:
        decoder.decode(content)
    return 1000 * (time.process_time() - began) / len(files)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path, help="class folders of ImageNet photos")
    sets = [contents(ensure_sample(print)), contents(parser.parse_args().photos)]

    pillow = Decoder("pillow")
    figures = {
        "KB per file": [statistics.fmean(map(len, files)) / 1000 for files in sets],
        "kilopixels": [statistics.fmean(pillow.decode(file).size / 3000 for file in files) for files in sets],
    }
    for name in available_decoders():
        rounds = [[decoding_ms(Decoder(name), files) for files in sets] for _ in range(7)]
        figures[f"ms in {name}"] = [statistics.median(times) for times in zip(*rounds, strict=True)]
    for name, (sample, photos) in figures.items():
        print(f"{name}: sample {sample:.2f}, photos {photos:.2f}, ratio {sample / photos:.2f}")
    return int(any(abs(sample / photos - 1) > 0.2 for sample, photos in figures.values()))


if __name__ == "__main__":
    sys.exit(main())
