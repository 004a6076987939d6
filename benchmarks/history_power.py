"""What `trainmark history` finds in seeded simulated series.

A night's figure is its true level times 1 + noise × a standard normal number, drawn anew for each night.
"""

import argparse
from collections.abc import Callable

import numpy as np

from trainmark.analysis.history.trend import Trend, find_trend


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--noise", type=float, default=0.01)
    parser.add_argument("--nights", type=int, default=100)
    parser.add_argument("--series", type=int, default=5000, help="for each row")
    options = parser.parse_args()
    generator, count = np.random.default_rng(0), options.nights
    nights = np.arange(count)

    def row(
        truth: str, found: str, level: Callable[[int], np.ndarray], holds: Callable[[Trend, int], object]
    ):
        hits = 0
        for night in generator.integers(count // 10, count - count // 10, options.series, endpoint=True):
            figures = 1000 * level(night) * (1 + options.noise * generator.standard_normal(count))
            hits += bool(holds(find_trend(figures), night))
        print(f"| {truth} | {found} | {100 * hits / options.series:.1f} % |", flush=True)

    def is_placed(trend: Trend, night: int) -> bool:
        return any(abs(step.index - night) <= 1 and step.ratio < 1 for step in trend.steps)

    def step(night: int) -> np.ndarray:
        return 1 - 0.03 * (nights >= night)

    print("| Truth | Found | Share of the series |\n|---|---|---|")
    row("Flat", "Any change or drift", lambda _: np.ones(count), lambda t, _: t.steps or t.drift)
    row("A drop of 3 %", "Placed within one night", step, is_placed)
    row(
        "A drop of 3 %",
        "Its interval holds 0.97",
        step,
        lambda t, _: any(each.interval[0] <= 0.97 <= each.interval[1] for each in t.steps),
    )
    for drop, last in ((0.03, 1), (0.03, 3), (0.05, 1)):
        row(
            f"A drop of {100 * drop:g} % in the last {f'{last} nights' if last > 1 else 'night'}",
            "Placed within one night",
            lambda _, drop=drop, last=last: 1 - drop * (nights >= count - last),
            lambda trend, _, last=last: is_placed(trend, count - last),
        )
    for drop in (0.03, 0.06):
        row(
            f"A drift of −{100 * drop:g} % in all",
            "A drift, and no step",
            lambda _, drop=drop: 1 - drop * nights / (count - 1),
            lambda trend, _: trend.drift and not trend.steps,
        )


if __name__ == "__main__":
    main()
