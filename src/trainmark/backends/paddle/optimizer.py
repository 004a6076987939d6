"""PaddlePaddle's Momentum, whose L2 decay is added to the gradient as ours is."""

import paddle
from paddle import Tensor

from trainmark.spec.job import Case


class Optimizer:
    def __init__(self, weights: dict[str, Tensor], case: Case) -> None:
        self._weights, self._recipe = weights, case.recipe
        self._decayed, self._is_lars = case.decayed_parameters, case.recipe.optimizer == "lars"
        for name in () if self._is_lars else self._decayed:
            weights[name].regularizer = paddle.regularizer.L2Decay(float(self._recipe.weight_decay))
        self._momentum = momentum = paddle.optimizer.Momentum(
            1.0,
            self._recipe.momentum,
            list(weights.values()),
            use_nesterov=self._recipe.optimizer == "nesterov",
            use_multi_tensor=case.switches["fused_optimizer"],
        )
        # It would make them in its first step, which is too late for a resume.
        momentum._create_accumulators(paddle.pir.core.default_main_program().global_block(), weights.values())
        self.velocities = {
            name: momentum._get_accumulator("velocity", each) for name, each in weights.items()
        }

    @paddle.no_grad()
    def unscale(self, scale: float) -> bool:
        """Returns whether a gradient has overflowed."""
        gradients = [weight.grad for weight in self._weights.values()]
        return bool(paddle._C_ops.check_finite_and_unscale_(gradients, paddle.to_tensor([scale]))[1].item())

    @paddle.no_grad()
    def update(self, rate: float) -> None:
        if self._is_lars:  # whose velocity holds the rate
            for name, weight in self._weights.items():
                paddle.assign(
                    rate * self._trusted(weight) if name in self._decayed else rate * weight.grad, weight.grad
                )
        else:
            self._momentum.set_lr(float(rate))
        self._momentum.step()

    def clear_gradients(self) -> None:
        self._momentum.clear_grad(set_to_zero=False)

    def _trusted(self, weight: Tensor) -> Tensor:
        decay, size, slope = (
            self._recipe.weight_decay,
            weight.square().sum().sqrt(),
            weight.grad.square().sum().sqrt(),
        )
        trust = self._recipe.trust_coefficient * size / (slope + decay * size)
        return paddle.where((size > 0) & (slope > 0), trust, paddle.ones_like(trust)) * (
            weight.grad + decay * weight
        )
