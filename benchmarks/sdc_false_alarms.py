"""How many healthy runs of `trainmark accept --checks sdc` raise an alarm. Other flags go to that command."""

import argparse
import json
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

_SMALL = ["--batch-size", "4", "--duration", "10", "--devices", "2"]
_OWN = Path(__file__).parents[1] / "tests/support/faulty_models.py"
# The runs take these in turn, unless --model is given.
_MODELS = [
    ["--model", "tiny", "--image-size", "32"],
    ["--model", "llama-tiny"],
    ["--model", f"{_OWN}:healthy", "--image-size", "32"],
    ["--model", "torchvision:mobilenet_v3_small", "--image-size", "64"],
    ["--model", "resnet50", "--image-size", "64"],
]


def statuses(flags: list[str]) -> Counter[str]:
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "trainmark", "accept", "--checks", "sdc", "--json", "--out", folder]
        finished = subprocess.run([*command, *flags], capture_output=True, text=True)
    if not finished.stdout:
        sys.exit(finished.stderr)
    rows = [row for row in json.loads(finished.stdout)["checks"] if row["name"] == "sdc"]
    for row in rows:
        if row["status"] != "pass":
            print(f"  {row['host']}, device {row['device']}: {row['reason']}")
    return Counter(row["status"] for row in rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--runs", type=int, default=20)
    parser.add_argument("--model")
    options, given = parser.parse_known_args()
    models = [["--model", options.model]] if options.model else [[*each, *_SMALL] for each in _MODELS]
    alarms = 0
    for run in range(options.runs):
        model = models[run % len(models)]
        found = statuses([*model, "--seed", str(run), *given])
        alarms += set(found) != {"pass"}
        print(f"Run {run + 1}, {model[1]}: {dict(found)}", flush=True)
    print(f"{alarms} of {options.runs} runs had a device that did not pass.")
    sys.exit(bool(alarms))
