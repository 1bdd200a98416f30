"""Token sequences as a tree, and the plain way to read one: a path at a time."""

import copy
import inspect
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from prunelab.errors import RunError

CACHE_NAMES = ("cache", "past_key_values", "cache_params")  # by release of transformers and by family


class Node:
    """One token, after those of its ancestors. Whatever begins the same way shares nodes, and so is read once."""

    __slots__ = ("children", "parent", "position", "row", "token", "visible")

    def __init__(self, parent: "Node | None" = None, token: int = -1, row: int = 0) -> None:
        self.parent, self.token, self.row = parent, token, row
        self.position: int = parent.position + 1 if parent else -1
        self.children: dict[int, Node] = {}
        # Once read into a cache: a bit for each slot that this token may attend to.
        self.visible: int | None = None if parent else 0

    def child(self, token: int) -> "Node":
        if token not in self.children:
            self.children[token] = Node(self, token, self.row)
        return self.children[token]

    def extended(self, tokens: Sequence[int]) -> "Node":
        node = self
        for token in tokens:
            node = node.child(token)
        return node

    def path(self, after: "Node | None" = None) -> list["Node"]:
        """From below the root, or below `after`, down to this node."""
        nodes, node = [], self
        while node.parent is not None and node is not after:
            nodes.append(node)
            node = node.parent
        return nodes[::-1]

    def tokens(self, after: "Node | None" = None) -> list[int]:
        return [node.token for node in self.path(after)]


def checked_log_probs(logits: Tensor) -> Tensor:
    log_probs = logits.float().log_softmax(-1)
    if log_probs[:, 0].isnan().any():  # one NaN or infinite logit makes its whole row NaN
        raise RunError("The model's scores are not finite. Try --dtype bfloat16 or float32.")
    return log_probs


class PlainReader:
    """For any model, through its own cache where it has one. Slow, and the reference for the branching reader."""

    def __init__(self, module: Any) -> None:
        self.module, self.device = module, module.get_input_embeddings().weight.device
        self.tokens_read = 0
        accepted = inspect.signature(module.forward).parameters
        self._cache_name = next((name for name in CACHE_NAMES if name in accepted), "past_key_values")
        self._root = Node()
        self._caches: dict[Node, Any] = {}

    def begin(self, groups: Sequence[Sequence[Sequence[int]]]) -> None:
        """Start afresh, with prompts in groups that share a passage."""
        self._root, self._caches = Node(), {}

    def node(self, group: int, tokens: Sequence[int]) -> Node:
        return self._root.extended(tokens)

    @contextmanager
    def scratch(self, keep: Sequence[Node]) -> Iterator[None]:
        """What is read inside, beyond the nodes to `keep`, is not needed afterwards."""
        yield
        self._caches = {}

    @torch.no_grad()
    def log_probs(self, nodes: Sequence[Node]) -> Tensor:
        """The distribution of the token after each node."""
        rows: dict[Node, Tensor] = {}
        caches, wanted = {}, set(nodes)
        for node in sorted(wanted, key=lambda each: -each.position):
            if node in rows:
                continue
            cache = copy.deepcopy(self._caches.get(node.parent)) if node.parent else None
            path = [node] if cache is not None else node.path()
            tokens = torch.tensor([[each.token for each in path]], device=self.device)
            output = self.module(
                input_ids=tokens, use_cache=True, **({} if cache is None else {self._cache_name: cache})
            )
            self.tokens_read += len(path)
            caches[node] = next((output[name] for name in CACHE_NAMES if name in output), None)
            rows |= {each: output.logits[0, place].clone() for place, each in enumerate(path) if each in wanted}
        self._caches = caches
        return checked_log_probs(torch.stack([rows[node] for node in nodes]))
