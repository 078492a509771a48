"""Named tensors with text metadata, in one safetensors file."""

import safetensors.torch
import torch
from torch import Tensor

from twistflow.io.atomic import PathName, write_atomically


def write_tensors(path: PathName, tensors: dict[str, Tensor], metadata: dict[str, str]) -> None:
    """Write atomically. The tensors may be on any device, and may share memory."""
    copies = {
        name: value.to("cpu", memory_format=torch.contiguous_format, copy=True)
        for name, value in tensors.items()
    }
    with write_atomically(path) as temporary:
        temporary.write_bytes(safetensors.torch.save(copies, metadata))


def read_tensors(path: PathName) -> tuple[dict[str, Tensor], dict[str, str]]:
    """Return the tensors, on the CPU, and the metadata."""
    with safetensors.safe_open(path, framework="pt") as stored:
        names = stored.keys()
        return {name: stored.get_tensor(name).clone() for name in names}, stored.metadata() or {}
