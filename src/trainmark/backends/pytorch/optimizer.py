"""SGD and the loss scale. When fused, neither makes the host wait for the device."""

from typing import Any

import torch
from torch import Tensor, nn

from trainmark.spec.job import Job


class Optimizer:
    def __init__(self, network: nn.Module, job: Job, device: torch.device) -> None:
        case, recipe = job.case, job.case.recipe
        fused = case.switches["fused_optimizer"]
        decayed: list[Tensor] = []
        exempt: list[Tensor] = []
        for parameter in case.workload.parameters():
            group = decayed if parameter.role in recipe.decayed_roles else exempt
            group.append(network.get_parameter(parameter.name))
        rate = recipe.learning_rate(job.global_batch)
        groups: list[dict[str, Any]] = [
            {"params": decayed, "weight_decay": recipe.weight_decay},
            {"params": exempt},
        ]
        self._sgd = torch.optim.SGD(
            groups,
            lr=torch.tensor(rate, device=device) if fused else rate,
            momentum=recipe.momentum,
            fused=fused or None,
        )
        # Fused SGD leaves its velocities uninitialised when the loss scale skips the first step.
        for tensor in decayed + exempt:
            self._sgd.state[tensor]["momentum_buffer"] = torch.zeros_like(tensor)
        self._sgd.register_step_pre_hook(self._note_overflow)

        self._scaler = torch.GradScaler(device.type, case.loss_scale or 1, enabled=bool(case.loss_scale))
        self._static_scale = case.loss_scale if case.loss_scale_mode == "static" else None
        self._no, self._yes = torch.zeros((), device=device), torch.ones((), device=device)
        self._skipped = self._no

    def clear_gradients(self) -> None:
        self._sgd.zero_grad()

    def minimise(self, loss: Tensor) -> Tensor:
        """Returns a device scalar that is above 0 if the gradients overflowed and the step was skipped."""
        self._scaler.scale(loss).backward()
        self._skipped = self._yes  # unless fused, a skipped step never reaches the hook
        self._scaler.step(self._sgd)
        self._scaler.update(self._static_scale)
        return self._skipped

    def _note_overflow(self, sgd: torch.optim.Optimizer, *_: Any) -> None:
        self._skipped = getattr(sgd, "found_inf", self._no)
