"""Running calibration batches through a model one block at a time.

The model's own forward pass runs each time, with the finished blocks replaced by their stored output, and is cut
short after the current block. So every block gets its own mask and rotary angles, whatever the model's family.
"""

from collections.abc import Container, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from prunelab.calibration.memory import working_bytes
from prunelab.calibration.storage import Storage, storage_of
from prunelab.errors import InputError
from prunelab.hardware.devices import has_own_memory
from prunelab.hardware.disk_tensors import loaded
from prunelab.models.base import Model
from prunelab.models.inputs import Input, example_count, to_device
from prunelab.models.kinds.language import LanguageModel
from prunelab.models.placement import WeightStore
from prunelab.progress import SILENT, Progress
from prunelab.ranks import ALONE, Ranks
from prunelab.structure.layers import forward_hooks, is_layer, replaced_forwards, suppress_failure

SHARED_KV = "shared_kv_states"  # the argument in which Gemma's early blocks leave keys and values for later ones


class StopForward(Exception):
    """Raised by a hook to end a forward pass that has given what was needed."""


@dataclass(eq=False, repr=False)
class Stream:
    """The activations of some batches on their way through the blocks."""

    model: Model
    blocks: Sequence[nn.Module]
    batches: Sequence[Input]
    device: torch.device
    storage: Storage  # where the activations wait between passes
    reread: Container[int] = ()  # blocks whose outputs the model reads again, as a decoder does its encoder's
    progress: Progress = SILENT
    ranks: Ranks = ALONE  # among which `all_batches` are dealt
    all_batches: Sequence[Input] = ()  # by default its own

    def __post_init__(self) -> None:
        self.all_batches = self.all_batches or self.batches
        self.numbers = self.ranks.share(len(self.all_batches))  # of its own batches among them
        self.hidden: list[Tensor] = []  # each batch after the last finished block
        self.batch = 0  # the one that is passing through, for hooks
        self._layouts: list[tuple[torch.Size, int]] = []  # of each finished block's output: shape, and tuple length
        self._reread_outputs: dict[int, list[Tensor]] = {}
        self._extras: dict[int, list[Any]] = {}  # by batch, the rest of the last block's tuple; only with `reread`
        self._latest_extras: list[Any] | None = None  # the same for the latest pass, if that gave a tuple
        self._shared_kv: dict[int, dict[Any, tuple[Tensor, ...]]] = {}  # by batch
        self._latest_shared_kv: Mapping[Any, Sequence[Tensor]] = {}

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
        return sum(map(example_count, self.all_batches))

    @property
    def number(self) -> int:
        """The number, among all ranks' batches, of the one that is passing through."""
        return self.numbers[self.batch]

    def run_block(self, batch: int) -> Tensor | None:
        """Run a batch through the current block. Return its output, or None if a hook raised `StopForward` first."""
        outputs = []

        def capture(module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
            self._latest_shared_kv = kwargs.get(SHARED_KV) or {}
            self._latest_extras = list(output[1:]) if isinstance(output, tuple | list) else None
            outputs.append(output if self._latest_extras is None else output[0])
            raise StopForward

        with self.block.register_forward_hook(capture, with_kwargs=True):
            try:
                self.model_output(batch)
            except StopForward:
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
            output = self.output(batch)
            if batch == len(self.hidden):
                self.hidden.append(self.storage.keep(output))
            elif self.hidden[batch].shape == output.shape and not self.storage.scratch:
                self.hidden[batch].copy_(output)  # Copying in place keeps the heap from fragmenting.
            else:
                self.hidden[batch] = self.storage.keep(output)
            for kind, states in self._latest_shared_kv.items() if shares_keys_and_values(self.model) else ():
                self._shared_kv.setdefault(batch, {})[kind] = tuple(map(self.storage.keep, states))
            if self.reread:  # T5's blocks hand on their position bias.
                self._extras[batch] = _tensors_on(self._latest_extras or [], self.storage.device)
        tuple_length = 0 if self._latest_extras is None else 1 + len(self._latest_extras)
        self._layouts.append((self.hidden[0].shape[1:], tuple_length))
        self._latest_extras, self._latest_shared_kv = None, {}

    def skip(self) -> None:
        """Pass over the current block, as if it were not there."""
        self._keep_if_reread()
        self._layouts.append(self._layouts[-1])

    def _keep_if_reread(self) -> None:
        if self.position - 1 in self.reread:
            self._reread_outputs[self.position - 1] = list(map(self.storage.keep, self.hidden))

    @torch.no_grad()
    def model_output(self, batch: int) -> Tensor:
        """Return the model's output for a batch, computing only what comes after the finished blocks."""
        self.progress.check_stop()
        stubs = [(self.blocks[index], partial(self._stored_output, index, batch)) for index in range(self.position)]
        self.batch, inputs = batch, self.batches[batch]
        # Later blocks need nothing from the pixels, so one image will do. Tokens also size the attention masks.
        if stubs and isinstance(inputs, Tensor) and inputs.is_floating_point() and not self.reread:
            inputs = inputs[:1]
        with replaced_forwards(stubs):
            return self.model.logits(to_device(inputs, self.device))

    def _stored_output(self, index: int, batch: int, *args: Any, **kwargs: Any) -> Any:
        """Stand in for a finished block. An output that nothing reads needs only the right shape."""
        shape, tuple_length = self._layouts[index]
        if index == self.position - 1:
            output = self.hidden[batch].to(self.device, copy=True)  # The next block may write into its input.
            for kind, states in self._shared_kv.get(batch, {}).items():
                kwargs[SHARED_KV][kind] = tuple(loaded(state, self.device) for state in states)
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


@dataclass(frozen=True)
class CalibrationPass:
    """A model, and the unlabelled batches to pass through its blocks on a device."""

    model: Model
    blocks: Sequence[nn.Module]
    batches: Sequence[Input]
    device: torch.device
    progress: Progress = SILENT
    emphasis: Sequence[Tensor] = ()  # for each batch, how much the output at each position counts
    ranks: Ranks = ALONE

    @property
    def weights(self) -> WeightStore:
        return WeightStore(self.model, self.device)

    def subset(self, indices: Sequence[int]) -> "CalibrationPass":
        """Return the pass of only these batches."""
        emphasis = [self.emphasis[index] for index in indices if self.emphasis]
        return replace(self, batches=[self.batches[index] for index in indices], emphasis=emphasis)

    def stream(self, batches: Sequence[Input], storage: Storage | None = None, ranks: Ranks = ALONE) -> Stream:
        """Return a stream of this rank's batches at the first block. It runs only while the model's shell is loaded."""
        reread = _reread_blocks(self.model, self.blocks) or ()
        own, storage = [batches[number] for number in ranks.share(len(batches))], storage or Storage(self.device)
        return Stream(self.model, self.blocks, own, self.device, storage, reread, self.progress, ranks, batches)

    @contextmanager
    def streams(self, count: int, recordings: int = 0, ranks: Ranks = ALONE) -> Iterator[list[Stream]]:
        """Load the model's shell, and yield streams whose activations wait on the host or the disk if they must.

        `recordings` is how many more sets of activations the caller keeps beside them. The batches are dealt among the
        `ranks`, unless some would get none.
        """
        model, ranks = self.model, ranks if len(self.batches) >= ranks.count else ALONE
        copies = count * (1 + len(_reread_blocks(model, self.blocks) or ())) + recordings
        size = copies * model.activation_bytes(self.batches) // ranks.count
        with self.weights.shell(self.blocks):
            storage = storage_of(size, self.device, is_streamed=model.is_streamed, working_bytes=self._working_bytes)
            yield [self.stream(self.batches, storage, ranks) for _ in range(count)]

    @property
    def _working_bytes(self) -> int | None:
        """What editing one of a language model's blocks takes on a card, beside the activations."""
        if not has_own_memory(self.device) or not isinstance(self.model, LanguageModel):
            return None
        return working_bytes(self.model.module, max(batch.numel() for batch in self.batches))


def can_replay(model: Model, blocks: Sequence[nn.Module] = ()) -> bool:
    """Return False if the blocks, by default all of the model's, pass more to each other than their outputs."""
    return _reread_blocks(model, blocks or list(model.blocks.values())) is not None


def _reread_blocks(model: Model, blocks: Sequence[nn.Module]) -> frozenset[int] | None:
    """Return the blocks whose outputs a stream must keep to give the model's own output, or None if even all fail."""
    if (key := tuple(blocks)) not in model.replays:
        towers = model.stacks if model.has_towers else []
        tower_ends = frozenset(blocks.index(tower[-1]) for tower in towers if tower[-1] in blocks)
        choices = (tower_ends, frozenset(range(len(blocks))))
        model.replays[key] = next((reread for reread in choices if _replay_agrees(model, blocks, reread)), None)
    return model.replays[key]


@torch.no_grad()
def _replay_agrees(model: Model, blocks: Sequence[nn.Module], reread: frozenset[int]) -> bool:
    inputs = model.examples
    expected = model.logits(inputs).float()
    stream = Stream(model, blocks, [inputs], model.device, Storage(model.device), reread)
    with suppress_failure():  # The model's own code may fail in any way on a block that is passed over.
        for _ in blocks:
            stream.advance()
        actual = stream.model_output(0).float()
        if actual.shape == expected.shape:
            return not ((actual - expected).abs() > 1e-2 * expected.abs().max()).any()
    return False


def shares_keys_and_values(model: Model) -> bool:
    config = model.module.config.get_text_config() if isinstance(model, LanguageModel) else None
    return bool(getattr(config, "num_kv_shared_layers", 0))


def require_replay(
    model: Model, blocks: Sequence[nn.Module] = (), remedy: str = "", *, allows_shared_kv: bool = False
) -> None:
    """Refuse a model that cannot run one block at a time, before it is pruned wrongly.

    A step may allow for shared keys and values if it changes no shape, and so none that a later block relies on.
    """
    if not can_replay(model, blocks) or (shares_keys_and_values(model) and not allows_shared_kv):
        raise InputError(
            f"The blocks of {type(model.module).__name__} share state, such as keys and values, so they cannot be "
            f"calibrated one at a time. {remedy}".strip()
        )


def closing_layers(trial: Stream) -> dict[nn.Module, tuple[nn.Module, int]]:
    """Find the layers of the current block whose output is that of a whole sublayer, such as attention.

    Each maps to that sublayer and the length of the tuple that it returns, which is 0 for a tensor.
    """
    closing: dict[nn.Module, tuple[nn.Module, int]] = {}
    calls: list[nn.Module] = []
    latest: tuple[Tensor, Tensor] | None = None

    def at_layer(layer: nn.Module, args: Any, output: Tensor) -> None:
        nonlocal latest
        latest = (output, output.clone())  # The copy reveals a residual that is added in place.
        calls.append(layer)

    def at_sublayer(sublayer: nn.Module, args: Any, output: Any) -> None:
        nonlocal latest
        first, *rest = output if isinstance(output, tuple) else (output,)
        if latest and first is latest[0] and first.equal(latest[1]) and all(extra is None for extra in rest):
            closing[calls[-1]] = sublayer, len(output) if isinstance(output, tuple) else 0
        latest = None

    sublayers = [child for child in trial.block.children() if not is_layer(child)]
    layers = [module for sublayer in sublayers for module in sublayer.modules() if is_layer(module)]
    with forward_hooks(layers, at_layer), forward_hooks(sublayers, at_sublayer):
        trial.output(0)
    return {layer: closed for layer, closed in closing.items() if calls.count(layer) == 1}


class SublayerCache:
    """A cache of the input of a sublayer's closing layer. Nothing before that layer may change while it is in use."""

    def __init__(self, stream: Stream, layer: nn.Module, sublayer: nn.Module, tuple_length: int) -> None:
        self.stream, self.layer, self.sublayer, self.tuple_length = stream, layer, sublayer, tuple_length
        self.is_final = False  # Once the layer's own edit is done, its output is cached in place of its input.
        self._inputs: dict[int, Tensor] = {}
        self._outputs: dict[int, Tensor] = {}

    @contextmanager
    def taken(self) -> Iterator[None]:
        forward = partial(self._forward, self.sublayer.forward)
        with (
            self.layer.register_forward_pre_hook(self._keep, prepend=True),
            replaced_forwards([(self.sublayer, forward)]),
        ):
            yield

    def _keep(self, layer: nn.Module, args: Any) -> None:
        if not self.is_final:
            self._inputs[self.stream.batch] = self.stream.storage.keep(args[0])

    def _forward(self, uncached: Any, *args: Any, **kwargs: Any) -> Any:
        batch, device = self.stream.batch, self.stream.device
        if self.is_final and batch in self._inputs:
            self._outputs[batch] = self.stream.storage.keep(self.layer(loaded(self._inputs.pop(batch), device)))
        if batch not in self._outputs:
            return uncached(*args, **kwargs)
        output = self._outputs[batch].to(device, copy=True)  # The block may write into it.
        return padded_tuple(output, self.tuple_length)
