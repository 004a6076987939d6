"""The loss scale of fp16, by the rules of PyTorch's GradScaler."""

import numpy as np

from trainmark.spec.job import Case
from trainmark.worker.backend import CLEAN_STEPS, LOSS_SCALE, State

_GROWTH_INTERVAL = 2000


class LossScale:
    def __init__(self, case: Case) -> None:
        self.is_used, self.value = bool(case.loss_scale), case.loss_scale or 1.0
        self._is_dynamic, self._clean_steps = case.loss_scale_mode == "dynamic", 0

    def update(self, skipped: bool) -> None:
        if not self._is_dynamic:
            return
        if skipped:
            self.value, self._clean_steps = self.value / 2, 0
        elif self._clean_steps + 1 == _GROWTH_INTERVAL:
            self.value, self._clean_steps = self.value * 2, 0
        else:
            self._clean_steps += 1

    def state(self) -> State:
        state = {LOSS_SCALE: np.array(self.value, np.float32), CLEAN_STEPS: np.array(self._clean_steps)}
        return state if self.is_used else {}

    def load_state(self, state: State) -> None:
        if self._is_dynamic:
            self.value, self._clean_steps = float(state[LOSS_SCALE]), int(state[CLEAN_STEPS])
