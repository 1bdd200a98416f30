"""Greedy allocation of one budget over many layers, each of which has several options."""

import heapq
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple


class LayerChoices(NamedTuple):
    """What one layer can become. It starts at option 0."""

    amounts: Sequence[float]  # of the budget that each option uses, such as bytes added or channels removed
    losses: Sequence[float]


def greedy_moves(
    layers: Sequence[LayerChoices], budget: float = math.inf, *, jumps: bool = False, overshoot: float = 0.0
) -> Iterator[tuple[int, int]]:
    """Yield (layer, option) for the move that adds the least loss for its amount, until no move fits the budget.

    A layer moves to its next option, or with `jumps` to any option of a larger amount. A move may exceed the budget by
    the share `overshoot` of its own amount, so 0.5 ends as near to the budget as it can.
    """
    heap: list[tuple[float, int, int, int, float]] = []

    def fits(amount: float) -> bool:
        return 0 < amount * (1 - overshoot) <= budget

    def push_best_move(layer: int, current: int) -> None:
        amounts, losses = layers[layer]
        reachable = range(len(amounts)) if jumps else range(len(amounts))[current + 1 : current + 2]
        moves = [
            ((losses[option] - losses[current]) / amount, option, layer, current, amount)
            for option in reachable
            if fits(amount := amounts[option] - amounts[current])
        ]
        if moves:
            heapq.heappush(heap, min(moves))

    for layer in range(len(layers)):
        push_best_move(layer, 0)
    while heap:
        _, option, layer, current, amount = heapq.heappop(heap)
        if fits(amount):  # The budget may have shrunk since this move was pushed.
            budget, current = budget - amount, option
            yield layer, option
        push_best_move(layer, current)


def allocate(
    layers: Sequence[LayerChoices], budget: float, *, jumps: bool = False, overshoot: float = 0.0
) -> list[int]:
    """Return the option that each layer has after all of `greedy_moves`."""
    chosen = dict(greedy_moves(layers, budget, jumps=jumps, overshoot=overshoot))
    return [chosen.get(layer, 0) for layer in range(len(layers))]
