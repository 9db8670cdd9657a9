"""Save and load sharded tensors with `torch.distributed.checkpoint`.

Its Hugging Face layout is plain safetensors, so nothing is unpickled. This module is slow to
import, so it is imported only when a checkpoint has shards.
"""

import warnings
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from safetensors import SafetensorError
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

from sae_lens_transcoders.ops.ranks import Ranks, ShardedTensor


def write_sharded(folder: Path, name: str, tensor: ShardedTensor, ranks: Ranks) -> None:
    """One tensor at a time, because the writer builds each rank's whole file in memory."""
    writer = dcp.HuggingFaceStorageWriter(str(folder / name), save_distributed=True)
    try:
        tensors = {name: _as_dtensor(tensor.local.cpu(), tensor.n_rows, ranks)}
        dcp.save(tensors, storage_writer=writer, process_group=ranks.host)
    except (dcp.CheckpointException, RuntimeError) as error:
        raise OSError(_cause(error)) from None


def read_sharded(folder: Path, name: str, n_rows: int, ranks: Ranks) -> ShardedTensor:
    """This rank's shard, however many ranks wrote the tensor."""
    reader = dcp.HuggingFaceStorageReader(str(folder / name))
    try:
        stored = reader.read_metadata().state_dict_metadata[name]
        assert isinstance(stored, dcp.TensorStorageMetadata)
        # The reader would leave the rows of a missing file unset.
        if sum(chunk.sizes[0] for chunk in stored.chunks) != n_rows:
            raise FileNotFoundError("a rank's file is missing")
        own = ranks.share(n_rows)
        part = torch.empty(own.stop - own.start, *stored.size[1:], dtype=stored.properties.dtype)
        with warnings.catch_warnings(action="ignore"):  # torch warns about `no_dist`
            dcp.load({name: _as_dtensor(part, n_rows, ranks)}, storage_reader=reader, no_dist=True)
    except (dcp.CheckpointException, KeyError, OSError, SafetensorError) as error:
        raise ValueError(f"{folder / name} is damaged: {_cause(error)}") from None
    return ShardedTensor(part, n_rows)


def _as_dtensor(part: Tensor, n_rows: int, ranks: Ranks) -> Tensor:
    if ranks.size == 1:
        return part
    mesh, shape = DeviceMesh.from_group(ranks.host, "cpu"), torch.Size([n_rows, *part.shape[1:]])
    return DTensor.from_local(part, mesh, [Shard(0)], shape=shape, stride=part.stride())


def _cause(error: BaseException) -> str:
    if isinstance(error, dcp.CheckpointException):
        return "; ".join(f"rank {rank}: {cause}" for rank, (cause, _) in error.failures.items())
    return str(error)
