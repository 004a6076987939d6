"""Which images a rank trains on at each step."""

import numpy as np
from numpy.typing import NDArray


class Sampler:
    """Ranks take turns at one endless stream: every image once, shuffled anew for each pass.

    `offset` rotates each pass, so that a short run can start where an earlier one stopped.
    """

    def __init__(
        self, images: int, batch_size: int, rank: int, ranks: int, seed: int, offset: int = 0
    ) -> None:
        self.batch_size, self.seed, self.offset = batch_size, seed, offset
        self._images, self._rank, self._ranks = images, rank, ranks
        self._epoch = -1
        self._order: NDArray[np.int32] = np.empty(0, np.int32)

    def first_position(self, step: int) -> int:
        return (step * self._ranks + self._rank) * self.batch_size

    def first_seed(self, step: int) -> int:
        """An image's crop is seeded by its place in the stream: this, plus its row."""
        return (self.seed << 64) + self.offset + self.first_position(step)

    def images(self, step: int) -> NDArray[np.int32]:
        epochs, places = np.divmod(self.first_position(step) + np.arange(self.batch_size), self._images)
        places = (places + self.offset) % self._images
        return np.concatenate(
            [self._shuffled(int(epoch))[places[epochs == epoch]] for epoch in np.unique(epochs)]
        )

    def _shuffled(self, epoch: int) -> NDArray[np.int32]:
        if epoch != self._epoch:
            self._epoch = epoch
            self._order = np.arange(self._images, dtype=np.int32)
            np.random.default_rng([self.seed, epoch]).shuffle(self._order)
        return self._order
