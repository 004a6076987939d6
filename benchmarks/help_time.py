"""How long `trainmark --help` takes, beside an interpreter that does nothing."""

import statistics
import subprocess
import sys
import time
from pathlib import Path

COMMANDS = {
    "python -c pass": [sys.executable, "-c", "pass"],
    "trainmark --help": [str(Path(sys.executable).with_name("trainmark")), "--help"],
}


def seconds(command: list[str]) -> float:
    began = time.perf_counter()
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - began


if __name__ == "__main__":
    rounds = [[seconds(command) for command in COMMANDS.values()] for _ in range(21)]
    bare, ours = (statistics.median(times) for times in zip(*rounds, strict=True))
    print(f"trainmark --help: {ours:.3f} s, {ours / bare:.1f} times the bare interpreter's {bare:.3f} s")
