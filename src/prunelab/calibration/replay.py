"""Running a model one block at a time.

The model's own forward pass runs each time, with the finished blocks replaced by their stored output, and is cut
short after the block in hand. So every block gets its own mask and rotary angles, whatever the model's family.
"""

from collections.abc import Callable, Container, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from prunelab.models.inputs import Input, example_count, uploaded
from prunelab.structure.layers import replaced_forwards


class EnoughSeen(Exception):
    """Raised by a hook to end a forward pass that has given what was needed."""


class Stream:
    """Batches on their way through the blocks."""

    def __init__(
        self,
        forward: Callable[[Input], Tensor],
        blocks: Sequence[nn.Module],
        batches: Sequence[Input],
        device: torch.device,
        storage: torch.device | None = None,
        *,
        keeps: Container[int] = (),
    ) -> None:
        """`keeps` has the blocks whose outputs the model reads again, as a decoder does its encoder's."""
        self.keeps, self._earlier = keeps, dict[int, list[Tensor]]()
        self.forward, self.blocks, self.batches = forward, blocks, batches
        self.device, self.storage = device, storage or device
        self.hidden: list[Tensor] = []  # each batch after the last finished block
        self._forms: list[tuple[torch.Size, int]] = []  # of each finished block's output: shape, and tuple length
        self._extras: list[list[Any]] = []  # for each batch, what else that block passed on; kept only with `keeps`
        self._latest: list[Any] | None = None  # the same of the latest pass, if it gave a tuple
        self.batch = 0  # the one that is passing through, for hooks

    def __len__(self) -> int:
        return len(self.batches)

    def beside(self, batches: Sequence[Input]) -> "Stream":
        """Other batches, at the start of the same way."""
        return Stream(self.forward, self.blocks, batches, self.device, keeps=self.keeps)

    @property
    def position(self) -> int:
        """The index of the current block: how many the batches have passed."""
        return len(self._forms)

    @property
    def block(self) -> nn.Module:
        """The one in hand."""
        return self.blocks[len(self._forms)]

    @property
    def example_count(self) -> int:
        return sum(map(example_count, self.batches))

    @torch.no_grad()
    def peek(self, batch: int) -> Tensor | None:
        """The output of the block in hand, or None if a hook raised EnoughSeen before its end."""
        outputs = []

        def capture(module: nn.Module, args: Any, output: Any) -> None:
            self._latest = list(output[1:]) if isinstance(output, tuple | list) else None
            outputs.append(output if self._latest is None else output[0])
            raise EnoughSeen

        with ExitStack() as stack:
            stack.enter_context(self.block.register_forward_hook(capture))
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
        self._keep_if_read_again()
        for batch in range(len(self)):
            output = self.output(batch).to(self.storage)
            if self.hidden[batch:] and self.hidden[batch].shape == output.shape:
                self.hidden[batch].copy_(output)  # in place, so that the heap does not fragment
            else:
                self.hidden[batch : batch + 1] = [output.clone()]
            if self.keeps:  # T5's blocks hand on their bias for positions
                self._extras[batch : batch + 1] = [_moved(self._latest or [], self.storage)]
        self._forms.append((self.hidden[0].shape[1:], 0 if self._latest is None else 1 + len(self._latest)))
        self._latest = None

    def error_beside(self, dense: "Stream") -> float:
        """Of the first batch after the last finished block, relative to the dense one."""
        wanted = dense.hidden[0].float()
        return float((self.hidden[0] - wanted).norm() / wanted.norm().clamp(min=1e-30))

    def skip(self) -> None:
        """Pass over the block in hand, as if it were not there."""
        self._keep_if_read_again()
        self._forms.append(self._forms[-1])

    def _keep_if_read_again(self) -> None:
        if (last := len(self._forms) - 1) in self.keeps:
            self._earlier[last] = [each.clone() for each in self.hidden]

    @torch.no_grad()
    def finish(self, batch: int) -> Tensor:
        """The model's output, computing only what comes after the finished blocks."""
        stubs = [(self.blocks[index], partial(self._stand_in, index, batch)) for index in range(len(self._forms))]
        self.batch, inputs = batch, self.batches[batch]
        # Later blocks need nothing from the pixels, so one image will do. Tokens also size the attention masks.
        if stubs and isinstance(inputs, Tensor) and inputs.is_floating_point() and not self.keeps:
            inputs = inputs[:1]
        with replaced_forwards(stubs):
            return self.forward(uploaded(inputs, self.device))

    def _stand_in(self, index: int, batch: int, *args: Any, **kwargs: Any) -> Any:
        shape, extras = self._forms[index]
        if index == len(self._forms) - 1:
            output = self.hidden[batch].to(self.device, copy=True)  # the next block may write into its input
            if extras and self.keeps:
                return (output, *_moved(self._extras[batch], self.device))
        elif index in self._earlier:
            output = self._earlier[index][batch].to(self.device, copy=True)
        else:
            given = args[0] if args else kwargs["hidden_states"]
            output = given if given.shape[1:] == shape else given.new_zeros(len(given), *shape)
        return (output, *[None] * (extras - 1)) if extras else output


def _moved(values: list[Any], device: torch.device) -> list[Any]:
    return [each.to(device) if isinstance(each, Tensor) else None for each in values]
