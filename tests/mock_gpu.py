"""One mock GPU: `with use_mock_gpu():` runs code written for CUDA on the CPU.

Tensors that would be on the GPU have a mark on their storage, so views and parameters share it.
They report "cuda:0", and an operation raises where PyTorch's would. Kernels, streams, CUDA graphs,
several GPUs and the inside of a backward pass are not modelled: this does not replace a real run.
Autocast is the CPU's, with that device's faults on thin grids (see test_precision.py).
"""

import contextlib
import threading
from unittest import mock

import torch
import torch._dynamo  # imported lazily otherwise, when it would remember the mock GPU
from torch import Tensor
from torch._C import _functorch as functorch
from torch.overrides import TorchFunctionMode

CPU, GPU = torch.device("cpu"), torch.device("cuda", 0)
QUERIES = {"device": GPU, "is_cuda": True, "is_cpu": False}
# These take tensors on any devices, and their results need no new mark.
DEVICE_AGNOSTIC = {
    *("copy_", "_foreach_copy_", "view_as", "expand_as", "reshape_as", "is_same_size"),
    *("backward", "device", "_parse_to", "_has_compatible_shallow_copy_type"),
}
# Elementwise kernels take a 0-dim CPU tensor as a number; these do not.
NO_SCALARS = {"cat", "concat", "stack", "hstack", "vstack", "column_stack", "equal"}
CONVOLUTIONS = {"conv1d", "conv2d", "conv3d"}
COPIES = {"tensor", "as_tensor", "asarray", "new_tensor"}


def get_storage(tensor):
    while functorch.is_functorch_wrapped_tensor(tensor):
        tensor = functorch.get_unwrapped(tensor)
    return tensor.untyped_storage()


def is_on_gpu(tensor):
    return hasattr(get_storage(tensor), "on_gpu")


def find_tensors(value):
    if isinstance(value, Tensor):
        return [value]
    if isinstance(value, list | tuple):
        return [tensor for part in value for tensor in find_tensors(part)]
    return []


def mark_device(tensor, gpu, sources=()):
    """`tensor` on that device; a copy if its memory is that of a source on the other."""
    if any(get_storage(one) is get_storage(tensor) and is_on_gpu(one) != gpu for one in sources):
        tensor = tensor.clone()
    if gpu:
        get_storage(tensor).on_gpu = True
    return tensor


def is_gpu(device):
    return isinstance(device, int) or torch.device(device).type == "cuda"


def require_same_device(condition, name):
    if not condition:
        raise RuntimeError(
            "Expected all tensors to be on the same device, but found at least two devices, "
            f"cuda:0 and cpu! (in {name})"
        )


def check_indexing(tensor, index, value=None):
    """After ATen's TensorIndexing.h and TensorAdvancedIndexing.cpp. A 0-dim index is an integer."""
    indices = [one for one in find_tensors(index) if one.ndim]
    if not is_on_gpu(tensor) and any(map(is_on_gpu, indices)):
        raise RuntimeError(
            "indices should be either on cpu or on the same device as the indexed tensor (cpu)"
        )
    if indices and isinstance(value, Tensor) and value.ndim:  # a slice is assigned by copy_
        require_same_device(is_on_gpu(value) == is_on_gpu(tensor), "index_put_")


def check_operands(name, inputs, written):
    """After TensorIterator, and FakeTensor._find_common_device."""
    strays = [one for one in inputs if not is_on_gpu(one) and (one.ndim or name in NO_SCALARS)]
    require_same_device(not strays and all(map(is_on_gpu, written)), name)


def move_tensor(name, tensor, *args, **kwargs):
    if name == "to" and not (args and isinstance(args[0], Tensor)):
        copy = kwargs.pop("copy", False)
        device, dtype, _, layout = torch._C._nn._parse_to(*args, **kwargs)
        gpu = is_on_gpu(tensor) if device is None else is_gpu(device)
        result = tensor.to(dtype=dtype, copy=copy, memory_format=layout or torch.preserve_format)
    elif name in ("to", "type_as"):
        gpu, result = is_on_gpu(args[0]), tensor.to(*args, **kwargs)
    else:
        gpu, result = name == "cuda", tensor
    return mark_device(result, gpu, [tensor])


def access_attribute(access, tensor, *value):
    name = access.__self__.__name__
    if name in QUERIES and is_on_gpu(tensor):
        return QUERIES[name]
    if name == "grad" and find_tensors(value):
        require_same_device(is_on_gpu(value[0]) == is_on_gpu(tensor), "an assignment to grad")
    result = access(tensor, *value)
    return (
        mark_device(result, is_on_gpu(tensor)) if name == "grad" and result is not None else result
    )


def round_to_tf32(tensor):
    """With 10 bits of mantissa. The gradient passes through."""
    rounded = (tensor.detach().view(torch.int32) & -(2**13)).view(torch.float32)
    return tensor + (rounded - tensor.detach())


class Mode(TorchFunctionMode):
    rounds = False  # whether convolutions use TF32 where they are allowed to

    def __torch_function__(self, func, types, args=(), kwargs=None):
        name, kwargs = func.__name__, dict(kwargs or {})
        if name in ("__get__", "__set__"):
            return access_attribute(func, *args)
        if name in DEVICE_AGNOSTIC:
            return func(*args, **kwargs)
        if name in ("to", "type_as", "cpu", "cuda"):
            return move_tensor(name, *args, **kwargs)
        if func is torch.autograd.grad:
            sources = find_tensors([*args, *kwargs.values()])
            return tuple(
                one if one is None else mark_device(one, is_on_gpu(wrt), sources)
                for one, wrt in zip(func(*args, **kwargs), args[1], strict=True)
            )
        inputs = find_tensors([*args, *kwargs.values()])
        gpu = any(map(is_on_gpu, inputs))
        if gpu and name in ("numpy", "__array__") and not kwargs.get("force"):
            raise TypeError("can't convert cuda:0 device type tensor to numpy. Use Tensor.cpu()")
        if name == "pin_memory":
            if gpu:
                raise RuntimeError("cannot pin a CUDA tensor: only dense CPU tensors can be pinned")
            return args[0].clone()
        if name in ("__getitem__", "__setitem__"):
            check_indexing(*args)
            gpu = is_on_gpu(args[0])
        elif name in COPIES:
            gpu = bool(args) and isinstance(args[0], Tensor) and is_on_gpu(args[0])
        elif gpu:
            in_place = name.endswith("_") and not name.endswith("__")
            check_operands(name, inputs, find_tensors([args[: int(in_place)], kwargs.get("out")]))
        if gpu and name == "scaled_dot_product_attention" and len(args[0]) > 65_535:
            raise RuntimeError("CUDA error: invalid configuration argument")
        rounds = self.rounds and gpu and name in CONVOLUTIONS and args[0].dtype == torch.float32
        if rounds and torch.backends.cudnn.conv.fp32_precision == "tf32":
            args = (*map(round_to_tf32, args[:2]), *args[2:])
        device = kwargs.get("device")
        if device is not None and str(device) != "meta":
            gpu, kwargs["device"] = is_gpu(device), CPU
        if (generator := kwargs.get("generator")) and is_gpu(generator.device) != gpu:
            raise RuntimeError(
                f"Expected a '{'cuda' if gpu else 'cpu'}' device type for generator "
                f"but found '{generator.device.type}'"
            )
        kwargs.pop("pin_memory", None)
        result = func(*args, **kwargs)
        if isinstance(result, Tensor):
            return mark_device(result, gpu, inputs)
        for one in find_tensors(result) if gpu else ():
            if not any(get_storage(one) is get_storage(source) for source in inputs):
                mark_device(one, gpu)
        return result


class Generator(torch.Generator):
    def __new__(cls, device="cpu"):
        return super().__new__(cls)

    def __init__(self, device="cpu"):
        self.gpu = is_gpu(device)

    @property
    def device(self):
        return GPU if self.gpu else CPU


class Autocast(torch.autocast):
    """The CPU's autocast stands in for CUDA's, so that results have the dtypes to be expected."""

    def __init__(self, device_type, *args, **kwargs):
        super().__init__("cpu", *args, **kwargs)


@contextlib.contextmanager
def use_mock_gpu():
    generator, run = Generator(GPU), threading.Thread.run

    def run_in_mode(thread):  # a mode belongs to one thread
        with Mode():
            run(thread)

    cuda = {
        "is_available": lambda: True,
        "is_initialized": lambda: True,
        "device_count": lambda: 1,
        "current_device": lambda: 0,
        "is_bf16_supported": lambda including_emulation=True: True,
        "is_current_stream_capturing": lambda: False,
        "device": contextlib.nullcontext,
        "set_device": lambda device: None,
        "synchronize": lambda device=None: None,
        "default_generators": (generator,),
        "get_rng_state": lambda device=None: generator.get_state(),
        "set_rng_state": lambda state, device=None: generator.set_state(state),
        "_lazy_init": lambda: None,
    }
    with (
        mock.patch.multiple(torch.cuda, **cuda),
        mock.patch.multiple(torch, Generator=Generator, autocast=Autocast),
        mock.patch.object(threading.Thread, "run", run_in_mode),
        Mode(),
    ):
        yield GPU
