"""trainmark's two profiles beside a plain torchvision loop: fp32, synthetic data, the same cores.

The contenders take turns, each in a fresh process. A ratio is the median of the rounds' own ratios, so
that a slow spell of the machine cancels out. Exits 1 if a target is missed.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from trainmark.worker.host import cpu_name, usable_cores

CONTENDERS = ("stock", "plain", "tuned")


def measure(contender: str, options: argparse.Namespace) -> dict[str, float]:
    flags = ["--device-type", options.device_type, "--batch-size", str(options.batch_size)]
    flags += ["--warmup", str(options.warmup), "--steps", str(options.steps)]
    if contender == "plain":
        threads = {"OMP_NUM_THREADS": str(len(usable_cores(os.sched_getaffinity(0))))}
        command = [sys.executable, str(Path(__file__).with_name("plain_loop.py")), *flags]
        return json.loads(subprocess.check_output(command, env=os.environ | threads))
    with tempfile.TemporaryDirectory() as out:
        flags += ["--profile", contender, "--precision", "fp32", "--data", "synthetic", "--devices", "1"]
        command = [
            sys.executable,
            "-m",
            "trainmark",
            "bench",
            *flags,
            "--repeats",
            "1",
            "--out",
            out,
            "--json",
        ]
        finished = subprocess.run(command, capture_output=True, text=True)
    if finished.returncode:
        sys.exit(finished.stderr)
    return json.loads(finished.stdout)["cases"][0]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device-type", choices=["cpu", "gpu"], default="cpu")
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--warmup", type=int, default=2)
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()

    print(f"{cpu_name()}, {len(os.sched_getaffinity(0))} CPUs, batch {options.batch_size}", flush=True)
    rounds = []
    for number in range(options.rounds):
        order = CONTENDERS[::-1] if number % 2 else CONTENDERS
        rounds.append({contender: measure(contender, options) for contender in order})
        rates = (f"{name} {rounds[-1][name]['images_per_second']:.2f}" for name in CONTENDERS)
        print(f"round {number + 1}: {', '.join(rates)} images/s", flush=True)

    def median(contender: str, figure: str) -> float:
        return statistics.median(turn[contender][figure] for turn in rounds)

    def ratio(contender: str, figure: str) -> float:
        return statistics.median(turn[contender][figure] / turn["plain"][figure] for turn in rounds)

    for name in CONTENDERS:
        rate, memory = median(name, "images_per_second"), median(name, "peak_memory_bytes")
        print(f"{name}: {rate:.2f} images/s, {memory / 1e9:.2f} GB")

    targets = [
        ("tuned / plain, rate", ratio("tuned", "images_per_second"), 1.7, float("inf")),
        ("stock / plain, rate", ratio("stock", "images_per_second"), 0.95, 1.05),
        ("tuned / plain, peak memory", ratio("tuned", "peak_memory_bytes"), 0, 1.4),
        ("stock / plain, peak memory", ratio("stock", "peak_memory_bytes"), 0, 1.4),
    ]
    for name, value, lowest, highest in targets:
        verdict = "met" if lowest <= value <= highest else "MISSED"
        print(f"{name}: {value:.3f} (target {lowest} to {highest}: {verdict})")
    return int(not all(lowest <= value <= highest for _, value, lowest, highest in targets))


if __name__ == "__main__":
    sys.exit(main())
