"""How long `trainmark history` takes over many results, beside reading the same files' bytes.

Each is a default sweep of a host with 8 GPUs: 5 runs on one and 5 on all, of 350 steps and 30 s.
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests/support"))

from nights import night, planned
from records import environment, rank_events

STEPS, WARMUP, SAMPLES = 350, 30, 30


def events(step_s: float, rank: int) -> list[dict]:
    stream = rank_events(
        [round(step_s, 6)] * STEPS, 0.000123, 0.081234, gpu=[{}] * SAMPLES, warmup_s=[0.1] * WARMUP
    )
    stream[-2:-2] = [{"event": "heartbeat", "activity": "computing"}] * SAMPLES
    return [
        {"event": each["event"], "t": round(0.123457 * place, 6)} | each for place, each in enumerate(stream)
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--results", type=int, default=1000, help="each takes about 2.8 MB of disk")
    count, generator = parser.parse_args().results, random.Random(0)
    sweep = planned(environment(cores=64, gpus=8), devices=[1, 8], repeats=5)
    with tempfile.TemporaryDirectory() as scratch:
        for day in range(count):
            speed = generator.gauss(0.95 if day >= count // 2 else 1, 0.01)
            night(day, speed, sweep, f"{scratch}/{day}", {"commit": f"{day:x}"}, events=events)
        began = time.perf_counter()
        size = sum(len(path.read_bytes()) for path in Path(scratch).rglob("*.json*"))
        bytes_s, began = time.perf_counter() - began, time.perf_counter()
        command = [sys.executable, "-m", "trainmark", "history", scratch, "--json"]
        document = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
        history_s = time.perf_counter() - began
    for series in document["series"]:
        found = [(Path(each["folder"]).name, round(each["ratio"], 3)) for each in series["changes"]]
        print(f"{series['name']}: {len(series['points'])} points, changes {found}")
    print(f"{count:,} results, {size / 1e9:.2f} GB: history {history_s:.1f} s, bytes alone {bytes_s:.1f} s")


if __name__ == "__main__":
    main()
