"""Running calibration batches through a model one block at a time.

The model's own forward pass runs each time, with the finished blocks replaced by their stored output, and is cut
short after the current block. So every block gets its own mask and rotary angles, whatever the model's family.
"""

from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from prunelab.models.inputs import Input, example_count, uploaded
from prunelab.structure.layers import replaced_forwards


class EnoughSeen(Exception):
    """Raised by a hook to end a forward pass that has given what was needed."""


@dataclass(eq=False, repr=False)
class Stream:
    """The activations of some batches on their way through the blocks."""

    forward: Callable[[Input], Tensor]
    blocks: Sequence[nn.Module]
    batches: Sequence[Input]
    device: torch.device
    storage: torch.device  # where the activations wait between passes
    reread: Container[int] = ()  # blocks whose outputs the model reads again, as a decoder does its encoder's

    def __post_init__(self) -> None:
        self.hidden: list[Tensor] = []  # each batch after the last finished block
        self.batch = 0  # the one that is passing through, for hooks
        self._layouts: list[tuple[torch.Size, int]] = []  # of each finished block's output: shape, and tuple length
        self._reread_outputs: dict[int, list[Tensor]] = {}
        self._extras: dict[int, list[Any]] = {}  # by batch, the rest of the last block's tuple; only with `reread`
        self._latest_extras: list[Any] | None = None  # the same for the latest pass, if that gave a tuple

    def __len__(self) -> int:
        return len(self.batches)

    @property
    def position(self) -> int:
        """The index of the current block, which is the number of finished ones."""
        return len(self._layouts)

    @property
    def block(self) -> nn.Module:
        return self.blocks[self.position]

    @property
    def example_count(self) -> int:
        return sum(map(example_count, self.batches))

    def run_block(self, batch: int) -> Tensor | None:
        """Run a batch through the current block. Return its output, or None if a hook raised `EnoughSeen` first."""
        outputs = []

        def capture(module: nn.Module, args: Any, output: Any) -> None:
            self._latest_extras = list(output[1:]) if isinstance(output, tuple | list) else None
            outputs.append(output if self._latest_extras is None else output[0])
            raise EnoughSeen

        with self.block.register_forward_hook(capture):
            try:
                self.model_output(batch)
            except EnoughSeen:
                return outputs[0] if outputs else None
        raise RuntimeError("The model's forward pass did not reach one of its blocks.")

    def output(self, batch: int) -> Tensor:
        output = self.run_block(batch)
        assert output is not None
        return output

    def advance(self) -> None:
        """Pass every batch through the current block, and go on to the next."""
        self._keep_if_reread()
        for batch in range(len(self)):
            output = self.output(batch).to(self.storage)
            if batch == len(self.hidden):
                self.hidden.append(output.clone())
            elif self.hidden[batch].shape == output.shape:
                self.hidden[batch].copy_(output)  # Copying in place keeps the heap from fragmenting.
            else:
                self.hidden[batch] = output.clone()
            if self.reread:  # T5's blocks hand on their position bias.
                self._extras[batch] = _tensors_on(self._latest_extras or [], self.storage)
        tuple_length = 0 if self._latest_extras is None else 1 + len(self._latest_extras)
        self._layouts.append((self.hidden[0].shape[1:], tuple_length))
        self._latest_extras = None

    def skip(self) -> None:
        """Pass over the current block, as if it were not there."""
        self._keep_if_reread()
        self._layouts.append(self._layouts[-1])

    def _keep_if_reread(self) -> None:
        if self.position - 1 in self.reread:
            self._reread_outputs[self.position - 1] = [hidden.clone() for hidden in self.hidden]

    @torch.no_grad()
    def model_output(self, batch: int) -> Tensor:
        """Return the model's output for a batch, computing only what comes after the finished blocks."""
        stubs = [(self.blocks[index], partial(self._stored_output, index, batch)) for index in range(self.position)]
        self.batch, inputs = batch, self.batches[batch]
        # Later blocks need nothing from the pixels, so one image will do. Tokens also size the attention masks.
        if stubs and isinstance(inputs, Tensor) and inputs.is_floating_point() and not self.reread:
            inputs = inputs[:1]
        with replaced_forwards(stubs):
            return self.forward(uploaded(inputs, self.device))

    def _stored_output(self, index: int, batch: int, *args: Any, **kwargs: Any) -> Any:
        """Stand in for a finished block. An output that nothing reads needs only the right shape."""
        shape, tuple_length = self._layouts[index]
        if index == self.position - 1:
            output = self.hidden[batch].to(self.device, copy=True)  # The next block may write into its input.
            if tuple_length and self.reread:
                return (output, *_tensors_on(self._extras[batch], self.device))
        elif index in self._reread_outputs:
            output = self._reread_outputs[index][batch].to(self.device, copy=True)
        else:
            given = args[0] if args else kwargs["hidden_states"]
            output = given if given.shape[1:] == shape else given.new_zeros(len(given), *shape)
        return padded_tuple(output, tuple_length)


def padded_tuple(output: Tensor, length: int) -> Any:
    """Return the output at the head of a tuple of this length, or alone for a length of 0."""
    return (output, *[None] * (length - 1)) if length else output


def _tensors_on(values: list[Any], device: torch.device) -> list[Any]:
    return [value.to(device) if isinstance(value, Tensor) else None for value in values]
