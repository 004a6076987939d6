"""Running variances that are unbiased, as PyTorch's are. PaddlePaddle's depend on the kernel."""

import contextlib
from collections.abc import Iterator

import paddle
from paddle import Tensor, nn

from trainmark.spec.job import Job


class Unbiasing:
    def __init__(self, tensors: dict[str, Tensor], job: Job) -> None:
        layers = job.case.workload.layers(job.case.image_size) if _is_biased() else ()
        counts = {layer.norm_name: job.batch_size * side**2 for layer, side in layers}
        self._factors = [
            (tensors[f"{name}.running_var"], count / (count - 1))
            for name, count in counts.items()
            if count > 1
        ]

    @contextlib.contextmanager
    def around_a_pass(self) -> Iterator[None]:
        """The factor cancels on the old value, and stays on the share that the pass adds."""
        for variance, factor in self._factors:
            variance.scale_(1 / factor)
        yield
        for variance, factor in self._factors:
            variance.scale_(factor)


def _is_biased() -> bool:
    norm = nn.BatchNorm2D(1, momentum=0.0)
    norm(paddle.to_tensor([-1.0, 1.0]).reshape([2, 1, 1, 1]))
    return bool(norm._variance.item() < 1.5)  # it is 1 or 2
