"""Sampling the GPUs between two snapshots, for what leaves no trace in a counter."""

import ctypes
import threading
import time
from collections import Counter
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from trainmark.agent.hardware.gpus import Gpu, call, pcie_link
from trainmark.spec.health import SLOWDOWNS, GpuWatch, Xid
from trainmark.spec.inventory import PcieLink

INTERVAL_S = 0.5
_BUSY_PER_CENT = 50
_SLOWDOWN_BITS = dict(zip(SLOWDOWNS, (0x20, 0x40, 0x80, 0x08), strict=True))
_XID_EVENT = 0x8
_MOST_EVENTS = 1000  # at a time, since a failing GPU may never stop


@dataclass
class _Samples:
    gpu: Gpu
    busy_s: float = 0.0
    slowed_s: dict[str, float] = field(default_factory=dict)
    hottest_c: int | None = None
    link: tuple[int, int] = (0, 0)  # the greatest width and generation
    xids: Counter[int] = field(default_factory=Counter)

    def add(self, seconds: float) -> None:
        gpu = self.gpu
        if not (use := gpu.ask("GetUtilizationRates")) or use.gpu < _BUSY_PER_CENT:
            return
        reasons = gpu.ask("GetCurrentClocksEventReasons")
        if reasons is None:  # drivers before 535 know only the old name
            reasons = gpu.ask("GetCurrentClocksThrottleReasons")
        self.busy_s += seconds
        for name, bit in _SLOWDOWN_BITS.items() if reasons is not None else ():
            self.slowed_s[name] = self.slowed_s.get(name, 0.0) + (seconds if reasons & bit else 0.0)
        self.hottest_c = max(self.hottest_c or 0, gpu.ask("GetTemperature", 0) or 0) or None
        width, generation = gpu.ask("GetCurrPcieLinkWidth"), gpu.ask("GetCurrPcieLinkGeneration")
        self.link = max(self.link[0], width or 0), max(self.link[1], generation or 0)

    def pcie(self, root: Path) -> PcieLink | None:
        if not all(self.link):
            return None
        return replace(pcie_link(self.gpu, root), width=self.link[0], generation=self.link[1])


class GpuWatcher:
    def __init__(self, root: Path) -> None:
        self._root, self._lock, self._stopped = root, threading.Lock(), threading.Event()
        self._samples: dict[str, _Samples] = {}  # by UUID
        self._thread: threading.Thread | None = None
        self._events: Any = None
        self._registered: set[str] = set()

    def take(self, gpus: list[Gpu]) -> dict[str, GpuWatch]:
        """By UUID, what was seen since the last call. It then watches these GPUs."""
        with self._lock:
            self._read_events()
            found = {each.uuid: GpuWatch() for each in gpus}
            found |= {uuid: self._summary(each) for uuid, each in self._samples.items()}
            self._samples = {each.uuid: _Samples(each) for each in gpus}
            if gpus and not self._thread:
                self._register(gpus)
                self._thread = threading.Thread(target=self._watch, daemon=True)
                self._thread.start()
        return found

    def sample(self, seconds: float) -> None:
        with self._lock:
            self._read_events()
            for each in self._samples.values():
                each.add(seconds)

    def stop(self) -> None:
        self._stopped.set()
        if self._thread:
            self._thread.join()

    def _watch(self) -> None:
        last = time.monotonic()
        while not self._stopped.wait(INTERVAL_S):
            # One late sample must not stand for a long time.
            self.sample(min(time.monotonic() - last, 1.5 * INTERVAL_S))
            last = time.monotonic()

    def _summary(self, samples: _Samples) -> GpuWatch:
        xids = [Xid(samples.gpu.bus_id, code, count, 0.0) for code, count in samples.xids.items()]
        has_events = samples.gpu.uuid in self._registered
        link = samples.pcie(self._root)
        return GpuWatch(
            samples.busy_s, samples.slowed_s, samples.hottest_c, link, xids if has_events else None
        )

    def _register(self, gpus: list[Gpu]) -> None:
        """NVML gives Xid errors to any user, but only from now on."""
        self._events = call("nvmlEventSetCreate")
        for gpu in gpus if self._events else ():
            if gpu.register_events(_XID_EVENT, self._events):
                self._registered.add(gpu.uuid)

    def _read_events(self) -> None:
        by_address = {_address(each.gpu.handle): each for each in self._samples.values()}
        for _ in range(_MOST_EVENTS if self._registered else 0):
            if (event := call("nvmlEventSetWait", self._events, 0)) is None:
                break
            if event.eventType == _XID_EVENT and (samples := by_address.get(_address(event.device))):
                samples.xids[event.eventData] += 1


def _address(handle: Any) -> int | None:
    return ctypes.cast(handle, ctypes.c_void_p).value
