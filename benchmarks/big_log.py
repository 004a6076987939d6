"""`trainmark report` on a log of 1 GB in each format: its time, its memory, and whether the figure is right.

Nearly every line is a timed step, which is the most work for its size. Exits 1 if a target is missed.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from datetime import datetime, timedelta
from pathlib import Path

MAX_SECONDS_PER_GB, MAX_MB = 60, 300
STEP_S, BATCH, DEVICES = 0.25, 256, 8
RATE = BATCH * DEVICES / STEP_S
EPOCH_STEPS = 626
START = datetime(2023, 12, 31, 23)


def moment(step: int) -> datetime:
    return START + timedelta(seconds=step * STEP_S)


def dll(step: int) -> str:
    figures = f"train.loss : 6.93504  train.total_ips : {RATE:.2f} img/s"
    return f"DLL {moment(step).isoformat(' ', 'microseconds')} - Epoch: 0 Iteration: {step}  {figures}"


def raport(step: int) -> str:
    times = {"timestamp": f"{moment(step).timestamp():.6f}", "datetime": str(moment(step))}
    data = {"train.loss": 6.935041234, "train.total_ips": RATE}
    return (
        f"DLLL {json.dumps(times | {'elapsedtime': '1.0', 'type': 'LOG', 'step': [0, step], 'data': data})}"
    )


def time_history(step: int) -> str:
    figures = f"{STEP_S:.2f} seconds, {RATE:.2f} examples/second between steps {step - 1} and {step}"
    return f"I{moment(step):%m%d %H:%M:%S.%f} 140055507732224 keras_utils.py:133] TimeHistory: {figures}"


def mindspore(step: int) -> str:
    took = f"{1000 * STEP_S:.3f} ms"
    return f"epoch: {step} step: 1, loss is 6.906126\nepoch time: {took}, per step time: {took}"


def paddleclas(step: int) -> str:
    place = f"[{moment(step):%Y/%m/%d %H:%M:%S}] ppcls INFO: epoch:0   train step:{step}  lr: 0.100000,"
    costs = f"batch_cost: {STEP_S:.5f} s, reader_cost: 0.00076 s, ips: {RATE / DEVICES:.5f} samples/sec."
    return f"{place} loss:  7.0510 top1:  0.0039 top5:  0.0078 {costs}"


def tf_cnn(step: int) -> str:
    header = f"SingleSess:  False\nBatch size:  {BATCH * DEVICES} global\n" if step == 1 else ""
    return f"{header}{step}\timages/sec: {RATE:.1f} +/- 0.9 (jitter = 2.5)\t7.786"


def timm(step: int) -> str:
    figures = f"{STEP_S:.3f}s, {RATE:>7.2f}/s"
    place = f"Train: {step // EPOCH_STEPS} [{step % EPOCH_STEPS:>4d}/{EPOCH_STEPS} (  1%)]"
    return f"{place}  Loss: 6.91 (6.92)  Time: {figures}  ({figures})  LR: 1.000e-05  Data: 0.010 (0.024)"


def examples(step: int) -> str:
    place = f"Epoch: [{step // EPOCH_STEPS}][{step % EPOCH_STEPS + 1:4d}/{EPOCH_STEPS}]"
    scores = "Loss 7.1570e+00 (7.0590e+00)\tAcc@1   0.00 (  0.04)\tAcc@5   0.39 (  0.39)"
    return f"{place}\tTime {STEP_S:6.3f} ({STEP_S:6.3f})\tData  0.000 ( 0.187)\t{scores}"


def torchvision(step: int) -> str:
    epoch, step = divmod(step, EPOCH_STEPS)
    eta = timedelta(seconds=int((EPOCH_STEPS - step) * STEP_S))
    scores = "loss: 6.9894 (6.9822)  acc1: 0.0000 (0.0000)  acc5: 0.0000 (0.2841)"
    figures = f"img/s: {RATE / DEVICES:.12f}  {scores}  time: {STEP_S:.4f}  data: 0.0000  max mem: 3524"
    return f"Epoch: [{epoch}]  [{step:3d}/{EPOCH_STEPS}]  eta: {eta}  lr: 0.1  {figures}"


def horovod(step: int) -> str:
    header = f"Batch size: {BATCH}\nNumber of GPUs: {DEVICES}\n" if step == 1 else ""
    return f"{header}Iter #{step - 1}: {RATE / DEVICES:.1f} img/sec per GPU"


FORMATS: dict[str, Callable[[int], str]] = {
    "dll": dll,
    "dll-tensorflow": lambda step: f"DLL {moment(step):%F %T.%f} - (0, {step}) total_ips : {RATE:.12f} ",
    "dll-mpirun": lambda step: "\n".join(
        f"{moment(step):%c}[1,{rank}]<stdout>:{dll(step)}" for rank in range(2)
    ),
    "dll-slurm": lambda step: "\n".join(f"{rank}: \x1b[32m{dll(step)}\x1b[0m" for rank in range(2)),
    "raport": raport,
    "time-history": time_history,
    "mindspore": mindspore,
    "paddleclas": paddleclas,
    "tf-cnn": tf_cnn,
    "timm": timm,
    "examples": examples,
    "torchvision": torchvision,
    "horovod": horovod,
}


def write(path: Path, line: Callable[[int], str], size: float) -> None:
    with path.open("w") as file:
        first = 1
        while file.tell() < size:
            file.write("".join(f"{line(step)}\n" for step in range(first, first + 10_000)))
            first += 10_000


def report(path: Path) -> tuple[float, float, float]:
    """The command's figure, its seconds and its peak MB."""
    flags = ["--devices", str(DEVICES), "--batch-size", str(BATCH), "--json"]
    began = time.perf_counter()
    process = subprocess.Popen(
        [sys.executable, "-m", "trainmark", "report", path, *flags], stdout=subprocess.PIPE
    )
    document = json.load(process.stdout)
    usage = os.wait4(process.pid, 0)[2]
    return (
        document["cases"][0]["images_per_second"],
        time.perf_counter() - began,
        usage.ru_maxrss * 1024 / 1e6,
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", type=float, default=1.0)
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=list(FORMATS))
    options, missed = parser.parse_args(), False
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "big.log")
        for name in options.formats:
            write(path, FORMATS[name], options.gigabytes * 1e9)
            rate, seconds, peak_mb = report(path)
            gigabytes = path.stat().st_size / 1e9
            is_met = (
                seconds / gigabytes < MAX_SECONDS_PER_GB and peak_mb < MAX_MB and abs(rate / RATE - 1) < 1e-3
            )
            missed |= not is_met
            figures = f"{gigabytes:.2f} GB in {seconds:5.1f} s and {peak_mb:3.0f} MB, {rate:,.1f} images/s"
            print(f"{name:<15} {figures}{'' if is_met else '  MISSED'}", flush=True)
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
