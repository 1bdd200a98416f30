"""A second torch device, `gpu:0`, whose memory is the host's.

It keeps CUDA's rules about mixing devices, runs out of memory at a set size, and counts what a card would pay for.
So it is evidence about placement, never about speed. Importing it changes torch for the whole process.
"""

import sys
import weakref
from collections import Counter
from dataclasses import dataclass, field

import torch
from torch.utils.backend_registration import _DummyBackendModule, _setup_privateuseone_for_python_backend

aten, HOST_KEYS = torch.ops.aten, torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
COPIES, INDEXING = {"copy_", "_copy_from"}, {"index", "index_put_", "_index_put_impl_"}
# Their result's value or size must reach the host.
WAITING = {"_local_scalar_dense", "nonzero", "equal", "masked_select", "_linalg_check_errors", "bincount", "_unique2"}
COMPOSITE_ON_HOST = {"copy_", "convolution", "convolution_backward", "native_layer_norm", "_linalg_check_errors"}
ROOMY = 1 << 40


@dataclass
class Card:
    capacity: int = ROOMY
    has_float64: bool = True  # as MPS has not
    used: int = 0
    peak: int = 0
    launches: int = 0
    waits: Counter = field(default_factory=Counter)  # by the line of prunelab that caused them
    uploads: int = 0  # that do not wait
    uploaded_bytes: int = 0  # waiting or not
    attention_shapes: set = field(default_factory=set)

    def reset(self, **settings):
        vars(self).update(vars(Card(used=self.used, peak=self.used, **settings)))

    def take(self, size):
        if self.used + size > self.capacity:
            raise torch.OutOfMemoryError(f"gpu out of memory: {size} bytes more than the {self.used} in use")
        self.used += size
        self.peak = max(self.peak, self.used)

    def give_back(self, size):
        self.used -= size


card = Card()


class Backend(_DummyBackendModule):
    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]

    def get_device_capability(self, device):
        return 9, 0

    def mem_get_info(self, device):
        return card.capacity - card.used, card.capacity

    def memory_allocated(self, device):
        return card.used

    memory_reserved = memory_allocated


_setup_privateuseone_for_python_backend("gpu", Backend())
DEVICE = torch.device("gpu", 0)


def _caller():
    frame = sys._getframe()
    while frame and not frame.f_globals.get("__name__", "").startswith("prunelab."):
        frame = frame.f_back
    return f"{frame.f_globals['__name__']}:{frame.f_lineno}" if frame else "elsewhere"


def _on_host(tensor):
    if tensor.is_cpu:
        return tensor
    alias = torch.empty(0, dtype=tensor.dtype)
    return alias.set_(tensor.untyped_storage().host, tensor.storage_offset(), tensor.shape, tensor.stride())


def _on_device(tensor, into=None):
    if tensor.dtype == torch.float64 and not card.has_float64:
        raise TypeError("Cannot convert a tensor of this device to float64")
    host = tensor.untyped_storage()
    card.take(host.nbytes())
    storage = torch._C._construct_storage_from_data_pointer(host.data_ptr(), DEVICE, host.nbytes())
    storage.host = host
    weakref.finalize(storage, card.give_back, host.nbytes())
    into = torch._C._acc.create_empty_tensor((0,), tensor.dtype) if into is None else into
    place = (tensor.storage_offset(), tensor.shape, tensor.stride())
    return aten.set_.source_Storage_storage_offset.redispatch(HOST_KEYS, into, storage, *place)


def _count_copy(target, source, non_blocking=False):
    if not card.has_float64 and torch.float64 in (target.dtype, source.dtype):
        raise TypeError("This device cannot move a tensor and convert float64 in one call")
    card.uploaded_bytes += source.nbytes * source.is_cpu
    if source.is_cpu and (non_blocking or not source.dim()):
        card.uploads += bool(source.dim())
    elif source.is_cpu or target.is_cpu:
        card.waits[_caller()] += 1
    else:
        card.launches += 1


def _count(op, name, args, kwargs, tensors):
    strays = [each for each in tensors if each.is_cpu and each.dim()]
    indices = [each for each in args[1] if each is not None] if name in INDEXING else []
    writes_to_host = name.endswith("_") and isinstance(args[0], torch.Tensor) and args[0].is_cpu
    if writes_to_host or any(all(each is not index for index in indices) for each in strays):
        raise RuntimeError(f"Expected all tensors to be on the same device, but {op} found gpu:0 and cpu")
    if kwargs.get("generator") and kwargs["generator"]._cdata not in _generators:
        raise RuntimeError(f"Expected a 'gpu' device type for generator in {op}")
    if strays or name in WAITING or any(each.dtype == torch.bool for each in indices):
        card.waits[_caller()] += 1
    elif not name.startswith(("empty", "resize")):
        card.launches += 1


def _mapped(change, value):
    """With each tensor changed. torch's own tree_map would take most of the device's time."""
    if isinstance(value, list | tuple):
        return type(value)([_mapped(change, each) for each in value])
    return change(value) if isinstance(value, torch.Tensor) else value


def _kernel(op):
    name = op.overloadpacket.__name__
    takes_tensor = [str(each.type) == "Tensor" for each in op._schema.arguments]

    def run(*args, **kwargs):
        originals = {}

        def aliased(tensor):
            alias = _on_host(tensor)
            originals[id(alias)] = (tensor, alias)
            return alias

        given, named = _mapped(aliased, args), {key: _mapped(aliased, each) for key, each in kwargs.items()}
        if name in COPIES:
            _count_copy(*args, **kwargs)
        else:
            _count(op, name, args, kwargs, [tensor for tensor, _ in originals.values()])
        if name == "histc":  # experts count their tokens with it, in integers that only a card takes
            return _on_device(op(given[0].float(), *given[1:], **named).to(given[0].dtype))
        # A number that stood for a tensor comes here as a number, which only another overload may take.
        has_number = any(
            wanted and isinstance(each, int | float) for wanted, each in zip(takes_tensor, args, strict=False)
        )
        result = (op.overloadpacket if has_number else op)(
            *given, **named | ({"device": "cpu"} if "device" in named else {})
        )
        for tensor, alias in originals.values() if op._schema.is_mutable else ():  # an `out` that was resized
            if not tensor.is_cpu and (tensor.shape, tensor.data_ptr()) != (alias.shape, alias.data_ptr()):
                _on_device(alias, tensor)
        return _mapped(lambda each: originals[id(each)][0] if id(each) in originals else _on_device(each), result)

    return run


def _attention(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, *, scale=None, enable_gqa=False):
    """Fused wherever a card's would be, so that the scores take no memory."""
    card.attention_shapes.add((query.shape, key.shape, attn_mask is not None))
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.zeros_like(attn_mask, dtype=query.dtype).masked_fill_(~attn_mask, -torch.inf)
    is_usual = query.dim() == 4 and query.shape[-1] == value.shape[-1] and not dropout_p
    if is_usual and torch.backends.cuda.flash_sdp_enabled() and not getattr(attn_mask, "requires_grad", False):
        fused = aten._scaled_dot_product_flash_attention_for_cpu
        return fused(query, key, value, is_causal=is_causal, attn_mask=attn_mask, scale=scale)[0]
    plain = aten._scaled_dot_product_attention_math
    return plain(query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)[0]


def _lowered(op):
    def run(*args, **kwargs):
        dtype = torch.get_autocast_dtype("gpu")
        with torch.autocast("gpu", enabled=False):
            return op(*_mapped(lambda each: each.to(dtype), args), **kwargs)

    return run


def _register_kernels(library):
    for full_name in torch._C._dispatch_get_all_op_names():
        space, _, name = full_name.partition("::")
        packet, _, overload = name.partition(".")
        on_host, is_composite, is_taken = (
            torch._C._dispatch_has_kernel_for_dispatch_key(full_name, key)
            for key in ("CPU", "CompositeImplicitAutograd", "PrivateUse1")
        )
        if space == "aten" and (on_host or name in COMPOSITE_ON_HOST) and not is_composite and not is_taken:
            op = getattr(getattr(aten, packet), overload or "default")
            if op.is_view or packet in ("set_", "is_set_to"):
                library.impl(op, lambda *args, op=op, **named: op.redispatch(HOST_KEYS, *args, **named), "PrivateUse1")
            elif packet != "_fused_sdp_choice":
                library.impl(op, _kernel(op), "PrivateUse1")
    library.impl("_has_compatible_shallow_copy_type", lambda a, b: True, "PrivateUse1")
    library.impl("scaled_dot_product_attention", _attention, "AutogradPrivateUse1")
    for op in (aten.linear.default, aten.conv2d.default, aten.matmul.default):
        library.impl(op, _lowered(op), "AutocastPrivateUse1")


HostGenerator, _generators, _deepcopy = torch.Generator, {}, torch.Tensor.__deepcopy__


class Generator(HostGenerator):
    def __new__(cls, device="cpu"):
        if torch.device(device).type == "cpu":
            return HostGenerator()
        made = HostGenerator.__new__(cls)
        _generators[made._cdata] = made
        return made

    def manual_seed(self, seed):
        return super().manual_seed(seed + 1)  # a card draws other numbers than the host


_kernels, _fallbacks = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
_register_kernels(_kernels)
_fallbacks.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
torch.autograd.set_multithreading_enabled(False)
torch.Generator = Generator
torch.accelerator.synchronize = lambda device=None: None
torch.accelerator.empty_cache = lambda: None
# The backend has no allocator, so a storage cannot clone itself.
torch.Tensor.__deepcopy__ = lambda self, memo: self.detach().clone() if self.device == DEVICE else _deepcopy(self, memo)


def stand_in(monkeypatch):
    """Be the device of every run in this process that does not ask for the CPU."""
    from prunelab.hardware import devices
    from prunelab.jobs import context, doctor

    for module in (context, doctor):
        monkeypatch.setattr(module, "pick_device", lambda name, note=None: devices.HOST if name == "cpu" else DEVICE)
    devices.precise_device.cache_clear()
    devices.release_memory()
    card.reset()
