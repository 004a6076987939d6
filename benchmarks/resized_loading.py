"""Our loader on photos resized by `data convert --max-side`, and at full size. They take turns."""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from turns import check_target, ratio_quartiles

from trainmark.worker.host import cpu_name


def data(*arguments: object) -> dict:
    command = [sys.executable, "-m", "trainmark", "data", *map(str, arguments), "--json"]
    finished = subprocess.run(command, capture_output=True, text=True)
    if finished.returncode:
        sys.exit(finished.stderr or finished.stdout)
    return json.loads(finished.stdout)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path, help="class folders of full-size ImageNet photos")
    parser.add_argument("--max-side", type=int, default=256)
    parser.add_argument("--workers", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=5, help="2 or more")
    parser.add_argument("--duration", default="2", help="of each timing, in seconds")
    options = parser.parse_args()
    timing = ("--workers", options.workers, "--duration", options.duration)
    with tempfile.TemporaryDirectory() as folder:
        data("convert", options.photos, folder, "--to", "webdataset", "--max-side", options.max_side)
        sets = [("full size", options.photos), ("resized", folder)]
        rounds = [
            {name: data("bench", path, *timing) for name, path in sets[:: -1 if turn % 2 else 1]}
            for turn in range(options.rounds)
        ]
    print(cpu_name())
    for name, _ in sets:
        rate, per_core = (
            statistics.median(each[name][key] for each in rounds)
            for key in ("images_per_second", "images_per_cpu_second")
        )
        size_kb = rounds[0][name]["data"]["size_bytes"] / rounds[0][name]["data"]["images"] / 1000
        print(f"{name}: {rate:,.0f} images/s, {per_core:,.0f} per core, {size_kb:.0f} KB an image")
    rates = [{name: found["images_per_second"] for name, found in each.items()} for each in rounds]
    low, ratio, high = ratio_quartiles(rates, "resized", "full size")
    return 0 if check_target(f"resized ÷ full size (quartiles {low:.2f} and {high:.2f})", ratio, 2) else 1


if __name__ == "__main__":
    sys.exit(main())
