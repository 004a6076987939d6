"""LARS as MLPerf's reference has it, with the rate inside the velocity."""

from typing import Any

import torch
from torch import Tensor


class Lars(torch.optim.Optimizer):
    """In a group with a `trust_coefficient`, a tensor's rate is scaled by its own and its gradient's norm."""

    # GradScaler then hands over its scale and its overflow flag as tensors, and the host need not wait.
    _step_supports_amp_scaling = True

    def __init__(self, groups: list[dict[str, Any]], lr: Tensor, momentum: float) -> None:
        super().__init__(
            groups, {"lr": lr, "momentum": momentum, "weight_decay": 0.0, "trust_coefficient": None}
        )

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        scale, overflow = getattr(self, "grad_scale", None), getattr(self, "found_inf", None)
        for group in self.param_groups:
            weights = group["params"]
            gradients = [tensor.grad for tensor in weights]
            velocities = [self.state[tensor]["momentum_buffer"] for tensor in weights]
            # A skipped step is one that keeps all of its velocity, adds nothing and moves nothing.
            goes = torch.ones_like(group["lr"]) if overflow is None else (overflow.reshape(()) == 0).float()
            if scale is not None:
                torch._foreach_div_(gradients, scale.reshape(()))
                for gradient in gradients:
                    gradient.nan_to_num_(0, 0, 0)
            rates = goes * group["lr"] * _trust(group, weights, gradients)
            pushes = torch._foreach_add(gradients, weights, alpha=group["weight_decay"])
            torch._foreach_mul_(pushes, rates.unbind())
            torch._foreach_mul_(velocities, goes * group["momentum"] + (1 - goes))
            torch._foreach_add_(velocities, pushes)
            torch._foreach_sub_(weights, torch._foreach_mul(velocities, goes))


def _trust(group: dict[str, Any], weights: list[Tensor], gradients: list[Tensor]) -> Tensor:
    if group["trust_coefficient"] is None:
        return weights[0].new_ones(len(weights))
    sizes, slopes = (torch.stack(torch._foreach_norm(tensors)) for tensors in (weights, gradients))
    trust = group["trust_coefficient"] * sizes / (slopes + group["weight_decay"] * sizes)
    return torch.where((sizes > 0) & (slopes > 0), trust, 1.0)
