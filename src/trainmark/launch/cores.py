"""Sharing a host's cores among its ranks."""


def assign_cores(cores: list[list[int]], ranks: int, cores_per_rank: int) -> list[list[list[int]]]:
    """Neighbouring cores for each rank. Where there are too few, ranks share them."""
    return [
        [cores[(rank * cores_per_rank + place) % len(cores)] for place in range(cores_per_rank)]
        for rank in range(ranks)
    ]
