"""The memory and the disk that a workload takes on one rank."""

from dataclasses import dataclass, replace

from prunelab.calibration.memory import ACTIVATION_SETS, HEADROOM, OPTIMISER_BYTES, DecoderSizes
from prunelab.calibration.storage import HOST_SHARE, MAX_BESIDE_STREAMED
from prunelab.estimates.workload import Workload, typical_scheme
from prunelab.exports.base import export_for
from prunelab.models.placement import MAX_BLOCK_ON_HOST, MAX_BLOCK_SHARE, MAX_TRAINING_SHARE, MAX_WEIGHT_SHARE
from prunelab.models.streaming import resident_bytes
from prunelab.specs.quantising import QuantiseSpec

LIBRARY_BYTES = 900_000_000  # of a worker that has imported torch and transformers, and has run a small model


@dataclass(frozen=True)
class Space:
    """Bytes. The least is what a block's forward work takes for one window, while all else waits elsewhere."""

    host: int
    device: int | None  # None where the device is the host
    least_host: int
    least_device: int
    run_folder: int
    export: int


def space_of(work: Workload, host_room: int, card_room: int | None) -> Space:
    sizes = work.sizes
    held = LIBRARY_BYTES + (0 if work.streams else resident_bytes(sizes.parameters, work.dtype))
    least_held = LIBRARY_BYTES + (0 if work.streams else sizes.weights)
    working = max(_working_bytes(work, sizes, card_room))
    least, _ = _working_bytes(work, replace(sizes, batch_size=1), card_room)
    waiting = max((_waiting_bytes(sizes, method) for method in work.methods), default=0)
    optimiser = OPTIMISER_BYTES * sizes.matrices if "distil" in work.methods else 0
    room_to_wait = HOST_SHARE * host_room
    if card_room is None:
        room_to_wait = min(room_to_wait, MAX_BESIDE_STREAMED) if work.streams else room_to_wait
        host, least_host, device = held + working + optimiser, least_held + least + optimiser, None
    else:
        # A block passes through the host on its way to its checkpoint.
        host, least_host = held + 2 * sizes.block, least_held
        if sizes.weights + optimiser > MAX_TRAINING_SHARE * card_room:
            host, optimiser = host + optimiser, 0
        on_card = waiting if waiting + HEADROOM * working < card_room else 0
        waiting -= on_card
        whole = sizes.weights if sizes.weights < MAX_WEIGHT_SHARE * card_room and not work.quantising else 0
        device = int(min(card_room, max(working + on_card, whole + optimiser)) if least <= card_room else least)
    on_disk = waiting if waiting > room_to_wait else 0
    run_folder = _checkpoint_bytes(work) + on_disk
    return Space(int(host + waiting - on_disk), device, int(least_host), int(least), run_folder, _export_bytes(work))


def _waiting_bytes(sizes: DecoderSizes, method: str) -> int:
    hessians = sizes.expert_hessians if method in ("SparseGPT", "quantise") else 0
    products = sizes.gradient_products + sizes.refit_moment_bytes if method == "reconstruct" else 0
    return ACTIVATION_SETS.get(method, 0) * sizes.activations + hessians + products


def _working_bytes(work: Workload, sizes: DecoderSizes, card_room: int | None) -> tuple[float, float]:
    """Return the device's peak in the block loop and in backward passes.

    Neither counts what waits between passes, or a resident model on a CPU.
    """
    head = sizes.itemsize * sizes.vocabulary * sizes.width
    block = sizes.block
    if work.streams and block > (MAX_BLOCK_ON_HOST if card_room is None else MAX_BLOCK_SHARE * card_room):
        block -= sizes.itemsize * sum(inputs * outputs for inputs, outputs in sizes.readers[len(sizes.dense_readers) :])
    if card_room is not None:
        shell = head if work.streams else sizes.shell
    elif work.streams:
        shell = 0
    else:
        shell = block = head = 0
    by_block, backward = sizes.block_work(), sizes.backward_work()
    peaks = [max(shell, head) + block + by_block["Wanda"]]  # Measuring loads the head.
    peaks += [shell + block + by_block[method] for method in work.methods if method in by_block]
    methods = [method for method in work.methods if method in backward]
    if work.quantising and work.quantising.mixes_types:  # Choosing types takes gradients too.
        methods.append("taylor")
    backward_peaks = [shell + max(head, 2 * block) + backward[method] for method in methods]
    return max(peaks), max(backward_peaks, default=0)


def _checkpoint_bytes(work: Workload) -> int:
    model, total = work.skeleton, 0
    if work.format and not work.inputs.template and export_for(work.format.name).rules_for(model).is_converted:
        total += work.sizes.parameters * model.dtype.itemsize
    for step in work.steps:
        if step.spec.structure in (None, "weights"):
            total += step.memory(model, model.block_tensor_names()).get("disk", 0)
        elif step.estimated_as:  # Only weights show which layers it refits. Each block's last ones are about a third.
            cut = work.sizes.matrices * model.dtype.itemsize if work.streams else 0
            total += 4 * work.sizes.matrices // 3 + cut
    return total


def _export_bytes(work: Workload) -> int:
    if not (target := work.format):
        return 0
    sizes, bits = work.sizes, 8 * work.skeleton.dtype.itemsize
    outside = sizes.parameters - sizes.matrices

    def file_bytes(spec: QuantiseSpec | None) -> int:
        if spec is None or spec.is_float:
            return sizes.parameters * (16 if target.float_type else bits) // 8
        outside_bits = bits if target.quantises == "blocks" else 8
        return int(sizes.matrices * typical_scheme(spec).file_bits + outside * outside_bits) // 8

    return sum(map(file_bytes, work.all_types)) or file_bytes(work.quantising)
