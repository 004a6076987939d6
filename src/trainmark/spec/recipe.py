"""The loss and the optimiser."""

from dataclasses import dataclass, field

from trainmark.spec.workload import Role


@dataclass(frozen=True)
class Recipe:
    """SGD, with the decay added to the gradient. The defaults are NVIDIA's for ResNet-50 v1.5."""

    # The recipe's rate in the first of its eight warm-up epochs: a benchmark starts from scratch.
    rate_per_256_images: float = 0.256 / 8
    momentum: float = 0.875
    weight_decay: float = 2**-15
    label_smoothing: float = 0.1
    decayed_roles: list[str] = field(
        default_factory=lambda: [
            role.value for role in Role if role not in (Role.NORM_SCALE, Role.NORM_SHIFT)
        ]
    )

    def learning_rate(self, global_batch: int) -> float:
        return self.rate_per_256_images * global_batch / 256
