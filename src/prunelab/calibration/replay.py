"""Running a model one block at a time.

The model's own forward pass runs each time, with the finished blocks replaced by their stored output, and is cut
short after the block in hand. So every block gets its own mask and rotary angles, whatever the model's family.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from prunelab.models.devices import upload
from prunelab.models.layers import replaced_forwards


class EnoughSeen(Exception):
    """Raised by a hook to end a forward pass that has given what was needed."""


class Stream:
    """Batches on their way through the blocks."""

    def __init__(
        self,
        forward: Callable[[Tensor], Tensor],
        blocks: Sequence[nn.Module],
        batches: Sequence[Tensor],
        device: torch.device,
        storage: torch.device | None = None,
        *,
        keeps_all: bool = False,
    ) -> None:
        """`keeps_all` is for a model that reads more of what came before than the last block's output."""
        self.keeps_all, self._earlier = keeps_all, list[list[Tensor]]()
        self.forward, self.blocks, self.batches = forward, blocks, batches
        self.device, self.storage = device, storage or device
        self.hidden: list[Tensor] = []  # each batch after the last finished block
        self._forms: list[tuple[torch.Size, int]] = []  # of each finished block's output: shape, and tuple length
        self._extras = 0
        self.batch = 0  # the one that is passing through, for hooks

    def __len__(self) -> int:
        return len(self.batches)

    @torch.no_grad()
    def peek(self, batch: int) -> Tensor | None:
        """The output of the block in hand, or None if a hook raised EnoughSeen before its end."""
        outputs = []

        def capture(module: nn.Module, args: Any, output: Any) -> None:
            self._extras = len(output) if isinstance(output, tuple | list) else 0
            outputs.append(output[0] if self._extras else output)
            raise EnoughSeen

        with ExitStack() as stack:
            stack.enter_context(self.blocks[len(self._forms)].register_forward_hook(capture))
            try:
                self.finish(batch)
            except EnoughSeen:
                return outputs[0] if outputs else None
        raise RuntimeError("The model's forward pass did not reach one of its blocks.")

    def output(self, batch: int) -> Tensor:
        output = self.peek(batch)
        assert output is not None
        return output

    def advance(self) -> None:
        """Pass every batch through the block in hand."""
        if self.keeps_all and self._forms:
            self._earlier.append([each.clone() for each in self.hidden])
        for batch in range(len(self)):
            output = self.output(batch).to(self.storage)
            if self.hidden[batch:] and self.hidden[batch].shape == output.shape:
                self.hidden[batch].copy_(output)  # in place, so that the heap does not fragment
            else:
                self.hidden[batch : batch + 1] = [output.clone()]
        self._forms.append((self.hidden[0].shape[1:], self._extras))

    @torch.no_grad()
    def finish(self, batch: int) -> Tensor:
        """The model's output, computing only what comes after the finished blocks."""
        stubs = [(self.blocks[index], partial(self._stand_in, index, batch)) for index in range(len(self._forms))]
        self.batch, inputs = batch, self.batches[batch]
        # Later blocks need nothing from the pixels, so one image will do. Tokens also size the attention masks.
        if stubs and inputs.is_floating_point() and not self.keeps_all:
            inputs = inputs[:1]
        with replaced_forwards(stubs):
            return self.forward(upload(inputs, self.device))

    def _stand_in(self, index: int, batch: int, *args: Any, **kwargs: Any) -> Any:
        shape, extras = self._forms[index]
        if index == len(self._forms) - 1:
            output = self.hidden[batch].to(self.device, copy=True)  # the next block may write into its input
        elif self.keeps_all:
            output = self._earlier[index][batch].to(self.device, copy=True)
        else:
            given = args[0] if args else kwargs["hidden_states"]
            output = given if given.shape[1:] == shape else given.new_zeros(len(given), *shape)
        return (output, *[None] * (extras - 1)) if extras else output
