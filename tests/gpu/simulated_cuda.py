"""A CUDA device that computes on the CPU, and refuses what a real one refuses.

It knows where each tensor lies, how much memory they take, and what a CUDA graph can hold. It knows nothing
of kernels, streams, rounding or NCCL; `make gpu-check` on a real GPU is for those.
"""

import weakref
from contextlib import ExitStack, contextmanager, nullcontext
from unittest import mock

import torch
import torch._dynamo  # Optimisers import it, and its import looks for devices.
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

CUDA, CPU = torch.device("cuda", 0), torch.device("cpu")
WHILE_CAPTURING = "operation not permitted when stream is capturing"

# They wait for the device, because their result's value or shape is needed in Python.
WAITING = {"item", "tolist", "nonzero", "unique", "bincount", "__bool__", "__int__", "__float__", "__index__"}
# They take only a shape from a tensor elsewhere, or are there to cross between devices.
CROSSING = {
    *("copy_", "set_", "__set__", "__setstate__", "__deepcopy__", "backward"),
    *("view_as", "expand_as", "reshape_as", "is_same_size", "_has_compatible_shallow_copy_type"),
}
# The second argument may lie on the CPU: indices, or the lengths of packed sequences.
CPU_SECOND = {"__getitem__", "__setitem__", "index_put", "index_put_", "lstm"}
PACKING = {"_pack_padded_sequence", "_pad_packed_sequence"}


def tensors_in(value):
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from tensors_in(item)


class SimulatedCuda(TorchFunctionMode):
    """
    Attributes:
        capacity, used, peak: of its memory, in bytes. What autograd keeps for itself is not seen.
        replays: of CUDA graphs so far.
    """

    def __init__(self, capacity):
        super().__init__()
        self.capacity, self.used, self.peak, self.replays = capacity, 0, 0, 0
        self.is_capturing = False
        self._storages = weakref.WeakSet()

    def holds(self, tensor):
        return tensor.untyped_storage() in self._storages

    def __torch_function__(self, func, types, args=(), kwargs=None):
        name, kwargs = getattr(func, "__name__", ""), dict(kwargs or {})
        if name == "__get__":
            return self._attribute(func, args[0])
        if name in ("to", "cpu", "cuda"):
            return self._transfer(name, args[0], args[1:], kwargs)
        if name in ("device", "_parse_to"):
            parsed = func(*args, **kwargs)
            return (CUDA, *parsed[1:]) if any(map(self.holds, tensors_in(args))) else parsed
        inputs = list(tensors_in((args, kwargs)))
        reads_device = any(map(self.holds, inputs))
        runs_here = reads_device
        if kwargs.get("device") is not None:
            runs_here = torch.device(kwargs["device"]).type == "cuda"
            kwargs["device"] = CPU if runs_here else kwargs["device"]
        if reads_device:
            self._check_inputs(name, args, inputs)
        if runs_here and kwargs.get("generator") is not None:
            raise RuntimeError("Expected a 'cuda' device type for generator but found 'cpu'")
        if (reads_device and name in WAITING) or (runs_here and name in ("tensor", "new_tensor")):
            self._wait(name)
        result = func(*args, **kwargs)
        if name == "as_tensor" and inputs and runs_here != reads_device:
            result = result.clone()
        if runs_here:
            known = {id(tensor) for tensor in inputs}
            for tensor in tensors_in(result[0] if name in PACKING else result):
                if id(tensor) not in known:
                    self._place(tensor)
        return result

    def _check_inputs(self, name, args, inputs):
        if name in ("numpy", "__array__"):
            raise TypeError("can't convert cuda:0 device type tensor to numpy")
        if name in PACKING and self.holds(args[1]):
            raise RuntimeError("'lengths' argument should be a 1D CPU int64 tensor")
        if name in CROSSING | PACKING:
            return
        allowed = set(map(id, tensors_in(args[1]))) if name in CPU_SECOND and self.holds(args[0]) else ()
        # A single number is handed to a kernel by value, unless it is the one that is written.
        elsewhere = [
            each for each in inputs if each.ndim and not self.holds(each) and id(each) not in allowed
        ]
        writes_elsewhere = name.endswith("_") and not name.startswith("_") and not self.holds(inputs[0])
        if elsewhere or writes_elsewhere:
            raise RuntimeError(
                f"{name}: expected all tensors to be on the same device, but found cuda:0 and cpu"
            )

    def _attribute(self, getter, tensor):
        if not self.holds(tensor):
            return getter(tensor)
        match getattr(getter.__self__, "__name__", None):
            case "device":
                return CUDA
            case "is_cuda":
                return True
            case "is_cpu":
                return False
        value = getter(tensor)
        return self._place(value) if isinstance(value, Tensor) else value

    def _transfer(self, name, tensor, args, kwargs):
        is_copy, was_here = kwargs.pop("copy", False), self.holds(tensor)
        dtype = layout = None
        if name != "to":
            goes_here = name == "cuda"
        else:
            device, dtype, _, layout = self.__torch_function__(torch._C._nn._parse_to, (), args, kwargs)
            goes_here = was_here if device is None else device.type == "cuda"
        if goes_here != was_here:
            self._wait("a copy between devices")
        moved = tensor.to(
            dtype or tensor.dtype,
            copy=is_copy or goes_here != was_here,
            memory_format=layout or torch.preserve_format,
        )
        return self._place(moved) if goes_here else moved

    def _place(self, tensor):
        storage = tensor.untyped_storage()
        if storage not in self._storages:
            if self.used + (size := storage.nbytes()) > self.capacity:
                raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {size} bytes")
            self._storages.add(storage)
            self.used += size
            self.peak = max(self.peak, self.used)
            weakref.finalize(storage, self._free, size)
        return tensor

    def _free(self, size):
        self.used -= size

    def _wait(self, operation):
        if self.is_capturing:
            raise RuntimeError(f"{operation}: {WHILE_CAPTURING}")


class RecordedGraph(TorchDispatchMode):
    """Keeps each kernel with its very tensors and constants. Like a real capture, it leaves no effect."""

    def __init__(self, device):
        super().__init__()
        self._device, self._kernels, self._overwritten = device, [], {}

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if torch.Tag.dynamic_output_shape in func.tags and "index" not in func.__name__:
            raise RuntimeError(f"{func}: {WHILE_CAPTURING}")
        values = dict(zip((each.name for each in func._schema.arguments), args, strict=False)) | kwargs
        written = [
            each.name for each in func._schema.arguments if each.alias_info and each.alias_info.is_write
        ]
        for tensor in tensors_in([values.get(name) for name in written]):
            if (storage := tensor.untyped_storage()) not in self._overwritten:
                self._overwritten[storage] = storage.clone()
        result = func(*args, **kwargs)
        read = {tensor.untyped_storage() for tensor in tensors_in(values)}
        is_new = [tensor.untyped_storage() not in read for tensor in tensors_in(result)]
        if func.namespace != "profiler" and (written or any(is_new)):
            self._kernels.append((func, args, kwargs, list(tensors_in(result)), is_new))
        return result

    @contextmanager
    def capturing(self):
        random, self._device.is_capturing = torch.get_rng_state(), True
        try:
            with self:
                yield
        finally:
            self._device.is_capturing = False
            with torch._C.DisableTorchFunction():
                for storage, contents in self._overwritten.items():
                    storage.copy_(contents)
            self._overwritten.clear()
            torch.set_rng_state(random)

    def replay(self):
        self._device.replays += 1
        with torch._C.DisableTorchFunction(), torch.no_grad():
            for func, args, kwargs, outputs, is_new in self._kernels:
                for output, value, own in zip(
                    outputs, tensors_in(func(*args, **kwargs)), is_new, strict=True
                ):
                    if own:
                        output.data.copy_(value)


@contextmanager
def simulated_cuda(capacity=8 << 30):
    """Inside the block torch has one GPU, which is yielded. Its random numbers are the CPU's."""
    import torchvision  # noqa: F401 (it registers kernels by the real devices)

    device = SimulatedCuda(capacity)
    answers = {
        "is_available": True,
        "device_count": 1,
        "current_device": 0,
        "get_device_name": "simulated GPU",
        "get_device_capability": (8, 6),
        "get_arch_list": ["sm_75", "sm_80"],
        "set_device": None,
        "synchronize": None,
        "stream": nullcontext(),
        "Stream": mock.Mock(),
        "current_stream": mock.Mock(),
    }
    cuda = {name: lambda *_, answer=answer, **__: answer for name, answer in answers.items()} | {
        "default_generators": [mock.Mock()],
        "get_rng_state": lambda *_: torch.get_rng_state(),
        "set_rng_state": lambda state, *_: torch.set_rng_state(state),
        "mem_get_info": lambda *_: (device.capacity - device.used, device.capacity),
        "memory_allocated": lambda *_: device.used,
        "memory_reserved": lambda *_: device.used,
        "max_memory_allocated": lambda *_: device.peak,
        "reset_peak_memory_stats": lambda *_: setattr(device, "peak", device.used),
        "is_current_stream_capturing": lambda: device.is_capturing,
        "CUDAGraph": lambda: RecordedGraph(device),
        "graph": lambda graph, **_: graph.capturing(),
    }

    def autocast_on_the_cpu(self, device_type, *args, start=torch.autocast.__init__, **kwargs):
        start(self, "cpu", *args, **kwargs)

    def group_by_device(
        lists, *args, group=torch.optim.Optimizer._group_tensors_by_device_and_dtype, **kwargs
    ):
        groups = group(lists, *args, **kwargs).items()
        return {(own[0][0][0].device, dtype): own for (_, dtype), own in groups}

    elsewhere = {
        "torch.accelerator.current_accelerator": lambda **_: None,
        "torch.backends.cudnn.is_acceptable": lambda _: False,
        "torch.autocast.__init__": autocast_on_the_cpu,
        "torch.is_autocast_enabled": lambda *_, ask=torch.is_autocast_enabled: ask("cpu"),
        "torch.optim.Optimizer._group_tensors_by_device_and_dtype": staticmethod(group_by_device),
    }
    with ExitStack() as stack:
        stack.enter_context(mock.patch.multiple(torch.cuda, **cuda))
        for target, replacement in elsewhere.items():
            stack.enter_context(mock.patch(target, replacement))
        yield stack.enter_context(device)
