"""The data x fsdp x model device mesh, and where each kind of array lies on it.

The data axis is two of JAX's: "optimizer" holds the neighbours that shard the optimizer, and "data" counts such groups.
"""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec

from t5x_te.errors import UserError, require_count, switch_or_auto
from t5x_te.parallel.processes import require_joined

DATA_AXES = ("data", "optimizer")
BATCH_AXES = (*DATA_AXES, "fsdp")

_MOST_OPTIMIZER_SHARDS = 64  # More would save nothing that counts, and lengthen every ring.
_MOST_PACED_SHARDS = 256  # A longer ring is worth it where `paces_data_axis` then holds.

# T5X's logical axis names. Those not listed are never split.
_MESH_AXES: dict[str | None, tuple[str, ...]] = {
    "batch": BATCH_AXES,
    "optimizer": ("optimizer",),
    "embed": ("fsdp",),
    "heads": ("model",),
    "joined_kv": ("model",),
    "length": ("model",),  # only between blocks, under sequence parallelism
    "mlp": ("model",),
    "vocab": ("model",),
}

Axis = str | tuple[str, str] | None  # a logical name, or two that split one dimension


@dataclasses.dataclass(frozen=True)
class MeshSettings:
    """Devices that neither axis takes hold copies of the model and see different data.

    Attributes:
      model: Devices that split each layer's heads and MLP (tensor parallelism).
      fsdp: Devices that split the weights and optimizer state as well as the batch; -1 for all that are left.
      shard_optimizer: In training, shard the float32 weights, the optimizer's state and its work over the data axis.
    """

    model: int = 1
    fsdp: int = 1
    shard_optimizer: bool | str = "auto"

    def __post_init__(self) -> None:
        object.__setattr__(self, "shard_optimizer", switch_or_auto("SHARD_OPTIMIZER", self.shard_optimizer))
        require_count("TP_SIZE", self.model)
        if self.fsdp != -1:
            require_count("FSDP_SIZE", self.fsdp)


def make_mesh(settings: MeshSettings, devices: Sequence[Any] | None = None) -> Mesh:
    """The job's mesh. Neighbouring devices form the model axis, which carries the most traffic, then fsdp."""
    if devices is None:
        require_joined(jax.process_count())
    devices = sorted(jax.devices() if devices is None else devices, key=lambda d: (d.process_index, d.id))
    fsdp = max(len(devices) // settings.model, 1) if settings.fsdp == -1 else settings.fsdp
    if len(devices) % (fsdp * settings.model):
        raise UserError(
            f"TP_SIZE {settings.model} x FSDP_SIZE {fsdp} does not divide the {len(devices)} device(s) of this job. "
            "Choose sizes whose product does."
        )
    return _mesh_of(np.array(devices).reshape(-1, 1, fsdp, settings.model))


def optimizer_shards(settings: MeshSettings, mesh: Mesh, width: int) -> int:
    """The most devices of the data axis that can split every matrix of a model this wide: 16 of 144, for one."""
    common = math.gcd(data_shards(mesh), width // mesh.shape["fsdp"]) if settings.shard_optimizer else 1
    shards = max(n for n in range(1, _MOST_OPTIMIZER_SHARDS + 1) if common % n == 0)
    if common == data_shards(mesh) <= _MOST_PACED_SHARDS and paces_data_axis(with_optimizer_shards(mesh, common)):
        shards = common
    if settings.shard_optimizer is True and shards == 1 < data_shards(mesh):
        raise UserError(
            f"SHARD_OPTIMIZER is on, but no group of the data axis's {data_shards(mesh)} devices divides the model's "
            f"width of {width}. Use another number of devices, or set it to 'auto'."
        )
    return shards


def with_optimizer_shards(mesh: Mesh, shards: int) -> Mesh:
    return _mesh_of(mesh.devices.reshape(-1, shards, *mesh.devices.shape[2:]))


def _mesh_of(grid: np.ndarray) -> Mesh:
    return Mesh(grid, (*BATCH_AXES, "model"), axis_types=(AxisType.Auto,) * grid.ndim)


def axis_sizes(mesh: Mesh) -> dict[str, int]:
    """The size of each axis, as users count them."""
    return {"data": data_shards(mesh), "fsdp": mesh.shape["fsdp"], "model": mesh.shape["model"]}


def data_shards(mesh: Mesh | AbstractMesh) -> int:
    return math.prod(mesh.shape.get(axis, 1) for axis in DATA_AXES)


def batch_shards(mesh: Mesh) -> int:
    """The number of shards into which the mesh cuts a batch."""
    return data_shards(mesh) * mesh.shape["fsdp"]


def automatic_batch_shards() -> int:
    """The same for the batch that traced code sees: inside `shard_map`, some of the cutting is already done."""
    mesh = jax.sharding.get_abstract_mesh()
    return math.prod(mesh.shape[axis] for axis in BATCH_AXES if axis in mesh.auto_axes)


def paces_data_axis(mesh: Mesh | AbstractMesh) -> bool:
    """Whether it suits `model.layer_order`: the model axis sends within each layer, and the data axis between them.

    The whole data axis must shard the optimizer. Where a reduction has a second stage, XLA overlaps only that.
    """
    return mesh.shape.get("model", 1) > 1 and data_shards(mesh) == mesh.shape["optimizer"] > 1 == mesh.shape["fsdp"]


def partition_spec(axes: Sequence[Axis], without: Sequence[str] = ()) -> PartitionSpec:
    """The mesh axes for an array's logical axes, leaving out the mesh axes in `without`."""

    def mesh_axes(axis: Axis) -> tuple[str, ...] | None:
        names = axis if isinstance(axis, tuple) else (axis,)
        return tuple(a for name in names for a in _MESH_AXES.get(name, ()) if a not in without) or None

    return PartitionSpec(*map(mesh_axes, axes))


def stored_axes(mesh: Mesh | AbstractMesh, shape: Sequence[int], axes: Sequence[str]) -> tuple[Axis, ...]:
    """The axes of a stored weight, its gradient and its optimizer state. Norms and bias tables stay whole.

    The optimizer shards the first dimension that it can, whose shards are gathered without a copy.
    """
    shards = mesh.shape.get("optimizer", 1)
    for index, (size, axis) in enumerate(zip(shape, axes, strict=True)):
        parts = shards * math.prod(mesh.shape.get(name, 1) for name in _MESH_AXES.get(axis, ()))
        if shards > 1 and len(axes) > 1 and "embed" in axes and size % parts == 0:
            return (*axes[:index], (axis, "optimizer"), *axes[index + 1 :])
    return tuple(axes)


def sharding(mesh: Mesh, *axes: Axis) -> NamedSharding:
    """The sharding for these axes. With none, every device has a full copy."""
    return NamedSharding(mesh, partition_spec(axes))


def without_optimizer_shards(where: jax.sharding.Sharding) -> jax.sharding.Sharding:
    """The sharding that a weight or an optimizer slot would have without a sharded optimizer."""
    if not isinstance(where, NamedSharding) or where.mesh.shape.get("optimizer", 1) == 1:
        return where
    groups = ((axes,) if isinstance(axes, str) else axes or () for axes in where.spec)
    return where.update(spec=PartitionSpec(*(tuple(a for a in axes if a != "optimizer") or None for axes in groups)))


def constrain(x: jax.Array, *axes: Axis) -> jax.Array:
    """Pins a traced array's layout on the mesh in use. Model code otherwise reads as if for one device."""
    mesh = jax.sharding.get_abstract_mesh()
    if all(mesh.shape[axis] == 1 for axis in mesh.auto_axes):
        return x
    return jax.lax.with_sharding_constraint(x, partition_spec(axes, without=mesh.manual_axes))


def data_shard_of_process(mesh: Mesh) -> tuple[int, int]:
    """This process's shard of a batch's sequences, as (index, count).

    Processes that split one model between them need the same sequences, and so get the same index.
    """
    owners = np.vectorize(lambda device: device.process_index)(mesh.devices).reshape(batch_shards(mesh), -1)
    shards = {process: tuple(np.flatnonzero((owners == process).any(axis=1))) for process in np.unique(owners)}
    distinct = sorted(set(shards.values()))
    if len({len(shard) for shard in distinct}) > 1 or sum(map(len, distinct)) != batch_shards(mesh):
        raise UserError(
            f"TP_SIZE {mesh.shape['model']} cuts unevenly across this job's processes. "
            "Make it a divisor or a multiple of the devices per process."
        )
    return distinct.index(shards.get(jax.process_index(), distinct[0])), len(distinct)


def put_batch(mesh: Mesh, rows: Mapping[str, np.ndarray]) -> dict[str, jax.Array]:
    """One sharded batch, from each process's shard of the sequences (see `data_shard_of_process`)."""
    by_rows = sharding(mesh, "batch")
    return {name: jax.make_array_from_process_local_data(by_rows, value) for name, value in rows.items()}
