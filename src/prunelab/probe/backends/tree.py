"""Token sequences as trees, and what a reader of them does."""

import weakref
from collections.abc import Iterator, Sequence
from typing import Protocol

import torch
from torch import Tensor


class Node:
    """One token, after those of its ancestors. Whatever begins the same way shares nodes, and so is read once."""

    __slots__ = ("__weakref__", "children", "group", "parent", "position", "token")

    def __init__(self, parent: "Node | None" = None, token: int = -1, group: int = 0) -> None:
        self.parent, self.token, self.group = parent, token, group
        self.position: int = parent.position + 1 if parent else -1  # Each group has a root, which holds no token.
        # These are weak, so that a tree has no cycles and is freed without the garbage collector.
        self.children: dict[int, weakref.ref[Node]] = {}

    def extended(self, tokens: Sequence[int]) -> "Node":
        node = self
        for token in tokens:
            child = node.children[token]() if token in node.children else None
            if child is None:
                child = Node(node, token, self.group)
                node.children[token] = weakref.ref(child)
            node = child
        return node

    def path(self, after: "Node | None" = None) -> list["Node"]:
        """Return the nodes from below the root, or below `after`, down to this node."""
        nodes, node = [], self
        while node.parent is not None and node is not after:
            nodes.append(node)
            node = node.parent
        return nodes[::-1]

    def tokens(self) -> list[int]:
        return [node.token for node in self.path()]


def depth_first(wanted: Sequence[Node]) -> dict[Node, int]:
    """Return these nodes and their ancestors in depth-first order, group by group, with their descendant counts."""
    below: dict[Node | None, list[Node]] = {}
    for start in wanted:
        node: Node | None = start
        last = list[Node]()
        while node is not None and node not in below:
            below[node], last, node = last, [node], node.parent
        below.setdefault(node, []).extend(last)
    order = []
    waiting = sorted(below[None], key=lambda root: -root.group)
    while waiting:
        order.append(waiting.pop())
        waiting += below[order[-1]]
    counts = dict.fromkeys(order, 0)
    for node in reversed(order):
        if node.parent:
            counts[node.parent] += counts[node] + 1
    return {node: count for node, count in counts.items() if node.parent}


class Reader(Protocol):
    """A model that reads trees. It holds a frontier: the sequences that decoding may go on from."""

    device: torch.device
    tokens_read: int

    def read(self, wanted: Sequence[Node], starts: Sequence[Node]) -> Iterator[tuple[list[Node], Tensor]]:
        """Start afresh, and yield the logits after the `wanted` nodes, some at a time.

        The `starts`, which are among them and in the order of their groups, become the frontier.
        """

    def start_from(self, starts: Sequence[Node]) -> None:
        """Make these nodes, which the last `read` has passed, the frontier."""

    def extend(self, parents: Tensor, tokens: Tensor, live: Tensor) -> Iterator[Tensor]:
        """Make the frontier these members of it, each with one more token, and yield the logits after them.

        Only the `live` count. They come first, in the order of their parents. It waits for the device once.
        """
