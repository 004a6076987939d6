"""A plain torchvision training loop, as anyone would write it. It shares no code with trainmark.

Prints its rate and peak memory as JSON. `against_plain_loop.py` runs it.
"""

import argparse
import json
import re
import time
from pathlib import Path

import torch
import torchvision


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device-type", choices=["cpu", "gpu"], default="cpu")
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--warmup", type=int, default=2)
    parser.add_argument("--steps", type=int, default=5)
    options = parser.parse_args()

    on_gpu = options.device_type == "gpu"
    device = "cuda" if on_gpu else "cpu"
    torch.backends.cudnn.allow_tf32 = False
    model = torchvision.models.resnet50().to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.004, momentum=0.875, weight_decay=2**-15)
    criterion = torch.nn.CrossEntropyLoss(label_smoothing=0.1)
    images = torch.randn(options.batch_size, 3, 224, 224, device=device)
    labels = torch.randint(1000, (options.batch_size,), device=device)

    def train(steps: int) -> float:
        began = time.perf_counter()
        for _ in range(steps):
            optimizer.zero_grad()
            criterion(model(images), labels).backward()
            optimizer.step()
        if on_gpu:
            torch.cuda.synchronize()
        return time.perf_counter() - began

    train(options.warmup)
    rate = options.steps * options.batch_size / train(options.steps)
    resident = 1024 * int(re.findall(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[0])
    peak = torch.cuda.max_memory_reserved() if on_gpu else resident
    print(json.dumps({"images_per_second": rate, "peak_memory_bytes": peak}))


if __name__ == "__main__":
    main()
