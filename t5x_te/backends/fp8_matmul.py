"""The steps of an FP8 matmul and of its gradients. A module calls those that none of its own kernels does.

Shapes: T tokens, I input width, P parts, O output width.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from t5x_te.backends.base import Backend
from t5x_te.backends.xla_fp8 import FORWARD_DTYPE, Scaling, Scalings, gemm_precision, gradient_dtype
from t5x_te.kernels import interpreter, norm_gradient
from t5x_te.kernels.operands import ElementwiseOp, Fp8Operand, QuantizeInputs
from t5x_te.kernels.quantize import quantize
from t5x_te.parallel.mesh import automatic_batch_shards, constrain, partition_spec

Axes = tuple[str | None, str | None]  # logical, of a matrix's rows and columns


class Norm(NamedTuple):
    """An RMS norm's input [T, 1, I], scale [I] and inverse RMS [T]."""

    x: jax.Array
    scale: jax.Array
    inverse_rms: jax.Array


class Saved(NamedTuple):
    """What one matmul keeps for its backward pass."""

    x_transposed: jax.Array
    kernel: jax.Array
    amax: tuple[jax.Array, jax.Array]
    scalings: Scalings
    norm: Norm | None

    @classmethod
    def of(cls, x8: Fp8Operand, kernel8: Fp8Operand, scalings: Scalings, norm: Norm | None = None) -> "Saved":
        return cls(x8.transposed, kernel8.values, (x8.amax, kernel8.amax), scalings, norm)


class Factors(NamedTuple):
    """The float32 scalars that take the scales out of the results of a matmul's three GEMMs."""

    forward: jax.Array
    input_gradient: jax.Array
    kernel_gradient: jax.Array


def gemm_factors(scalings: Scalings) -> Factors:
    x, kernel, dy = (scaling.scale[0] for scaling in scalings)
    return Factors(1 / (x * kernel), 1 / (dy * kernel), 1 / (x * dy))


def fuses_norm_gradient(x: jax.Array) -> bool:
    """Whether our kernel computes the gradient of the norm of x.

    Under tensor parallelism it does not: XLA would lose more overlap with the preceding all-reduce than it saves.
    """
    return norm_gradient.supports_width(x.shape[-1]) and jax.sharding.get_abstract_mesh().shape.get("model", 1) == 1


@dataclasses.dataclass(frozen=True)
class Fp8Matmul:
    """An FP8 matmul of [T, 1, I] and [I, P, O], after an RMS norm if there is an `epsilon`. `axes` are the kernel's.

    An operand's `amax` has the backend's `amax_shape`. A matmul that `returns_residual` belongs to a module that also
    returns its input, for the residual connection. The gradient that comes back that way is then added in the norm's
    backward kernel.
    """

    backend: Backend
    axes: Axes
    epsilon: float | None = None
    returns_residual: bool = False

    @property
    def gathered_axes(self) -> Axes:
        """The kernel's axes during the matmul, for which FSDP gathers the model's width."""
        in_axis, out_axis = (None if axis == "embed" else axis for axis in self.axes)
        return in_axis, out_axis

    def quantize_input(self, op: ElementwiseOp, inputs: QuantizeInputs, scalings: Scalings) -> Fp8Operand:
        return self._operand(op, FORWARD_DTYPE, inputs, scalings[0], ("batch", self.gathered_axes[0]))

    def quantize_normed(
        self, x: jax.Array, norm_scale: jax.Array | None, scalings: Scalings
    ) -> tuple[Fp8Operand, Norm | None]:
        """The operand of x after the norm, if there is one, and what the norm's gradient needs."""
        if norm_scale is None or self.epsilon is None:
            return self.quantize_input(ElementwiseOp(), QuantizeInputs((x,)), scalings), None
        # XLA folds this sum into whatever makes x, so the kernel need never see a whole row.
        # It folds in the root too, if no other operation follows the sum.
        inverse_rms = jax.lax.rsqrt(((jnp.square(x.astype(jnp.float32)) + self.epsilon) / x.shape[2]).sum((1, 2)))
        inputs = QuantizeInputs((x,), inverse_rms, norm_scale[None])
        return self.quantize_input(ElementwiseOp(), inputs, scalings), Norm(x, norm_scale, inverse_rms)

    def quantize_kernel(self, kernel: jax.Array, scalings: Scalings) -> Fp8Operand:
        """The kernel's operand. Whatever multiplies by it first constrains it to the `gathered_axes`."""
        if scalings[1].operand is not None:
            return scalings[1].operand
        return self._operand(ElementwiseOp(), FORWARD_DTYPE, QuantizeInputs((kernel,)), scalings[1], self.axes)

    def forward(self, x8: Fp8Operand, kernel8: Fp8Operand, scalings: Scalings) -> jax.Array:
        """The output [T, P, O]."""
        in_axis, out_axis = self.gathered_axes
        transposed = constrain(kernel8.transposed, None, out_axis, in_axis)
        y = _gemm("ti,poi->tpo", x8.values[:, 0], transposed, gemm_factors(scalings).forward, backward=False)
        y = constrain(y, "batch", None, out_axis)
        if self.axes[1] == "embed":
            # XLA would copy the residual and fold it into the GEMM. Adding it in the next norm's reduction costs less.
            y = jax.lax.optimization_barrier(y)
        return y

    def quantize_gradient(self, op: ElementwiseOp, inputs: QuantizeInputs, scalings: Scalings) -> Fp8Operand:
        """The operand of the output's gradient, which is `op(inputs)`."""
        dtype = gradient_dtype(self.backend.settings)
        return self._operand(op, dtype, inputs, scalings[2], ("batch", self.gathered_axes[1]))

    def input_gradient(self, saved: Saved, dy8: Fp8Operand, d_residual: Any = None) -> tuple[jax.Array, Any]:
        """The gradients of the input [T, 1, I] and of the norm's scale, which is None without a norm."""
        dx, partial_sums = self._input_gradient(saved, dy8, d_residual)
        return dx, None if partial_sums is None else partial_sums.sum(0)

    def kernel_gradient(self, saved: Saved, dy8: Fp8Operand) -> jax.Array | None:
        """None for a kernel with `weight_slots`, whose gradient is part of `scalings_gradient`."""
        if saved.scalings[1].weight_slots is not None:
            return None
        return jax.lax.reduce_sum(self._kernel_gradients(saved, dy8), (0,))

    def scalings_gradient(self, saved: Saved, dy8: Fp8Operand) -> Any:
        """What the three quantisations measured, as the gradient of the scalings."""
        d_x, d_kernel, d_dy = map(Scaling.gradient, saved.scalings, (*saved.amax, dy8.amax))
        if (slots := saved.scalings[1].weight_slots) is not None:
            d_kernel = d_kernel._replace(weight_slots=self._kernel_gradients(saved, dy8).reshape(slots.shape))
        return d_x, d_kernel, d_dy

    def gradients(self, saved: Saved, dy8: Fp8Operand, d_residual: Any = None) -> tuple[Any, ...]:
        """The gradients of the input, the norm's scale, the kernel and the scalings."""
        d_x, d_kernel, d_dy = self.scalings_gradient(saved, dy8)
        slots = saved.scalings[0].weight_slots
        if slots is None or d_residual is None:
            dx, d_norm_scale = self.input_gradient(saved, dy8, d_residual)
        else:
            dx, partial_sums = self._input_gradient(saved, dy8, d_residual)
            d_x = d_x._replace(weight_slots=_padded_on_each_device(partial_sums, len(slots)))
            d_norm_scale = None
        return dx, d_norm_scale, self.kernel_gradient(saved, dy8), (d_x, d_kernel, d_dy)

    def _input_gradient(self, saved: Saved, dy8: Fp8Operand, d_residual: Any) -> tuple[jax.Array, Any]:
        """The input's gradient, and partial sums of that of the norm's scale."""
        in_axis, out_axis = self.gathered_axes
        kernel = constrain(saved.kernel, in_axis, None, out_axis)
        dx = _gemm("tpo,ipo->ti", dy8.values, kernel, gemm_factors(saved.scalings).input_gradient)
        dx = constrain(dx, "batch", in_axis)
        if saved.norm is None:
            return dx[:, None], None
        x, *norm = saved.norm
        if d_residual is None:
            dx, partial_sums = norm_gradient.reference_norm_gradient(dx, x[:, 0], jnp.zeros(()), *norm)
        else:
            dx, partial_sums = _sharded_norm_gradient(self.backend.emulated, dx, x[:, 0], d_residual[:, 0], *norm)
        return dx[:, None], partial_sums

    def _kernel_gradients(self, saved: Saved, dy8: Fp8Operand) -> jax.Array:
        factor = gemm_factors(saved.scalings).kernel_gradient
        return _product_of_each_shard(self.gathered_axes, saved.x_transposed[0], dy8.transposed, factor)

    def _operand(
        self, op: ElementwiseOp, dtype: str, inputs: QuantizeInputs, scaling: Scaling, axes: Axes
    ) -> Fp8Operand:
        # XLA computes all layers' reciprocals in a few launches, where it would take one to slice out each scale.
        return _sharded_operand(self.backend.emulated, op, dtype, axes, inputs, 1 / scaling.scale)


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3))
def _sharded_operand(
    interpret: bool, op: ElementwiseOp, dtype: str, axes: Axes, inputs: QuantizeInputs, scale_inv: jax.Array
) -> Fp8Operand:
    """An FP8 operand, each device quantising its own shard. Left to XLA, each would first gather the whole batch."""

    def on_device(inputs: QuantizeInputs, scale_inv: jax.Array) -> Fp8Operand:
        if interpret:
            operand = interpreter.interpreted(quantize, op, dtype, blocks=interpreter.BLOCKS)(inputs, scale_inv)
        else:
            operand = quantize(op, dtype, inputs, scale_inv)
        return operand._replace(amax=operand.amax[None])

    mesh = jax.sharding.get_abstract_mesh()
    if not mesh.auto_axes:
        return on_device(inputs, scale_inv)
    rows, columns = partition_spec(axes, without=mesh.manual_axes)
    one_group = inputs.column_factors is None or len(inputs.column_factors) == 1
    spec: Any = PartitionSpec
    array = spec(rows, None, columns)
    column_factors = spec(None if one_group else rows, columns)
    return jax.shard_map(
        on_device,
        in_specs=(QuantizeInputs(array, spec(rows), column_factors), spec()),
        out_specs=Fp8Operand(array, spec(None, columns, rows), spec(mesh.auto_axes)),
        axis_names=set(mesh.auto_axes),
        check_vma=False,
    )(inputs, scale_inv)


def _gemm(subscripts: str, a: jax.Array, b: jax.Array, factor: jax.Array, backward: bool = True) -> jax.Array:
    # XLA folds the factor into the GEMM. Behind the barrier it stays in float32 there, and GEMMs that share `a` are not
    # merged into one, for which their other operands would be copied.
    a, factor = jax.lax.optimization_barrier((a, factor))
    scaled = jnp.einsum(subscripts, a, b, precision=gemm_precision(backward), preferred_element_type=jnp.bfloat16)
    return scaled * factor.astype(jnp.bfloat16)


@functools.partial(jax.jit, static_argnums=0)
def _product_of_each_shard(axes: Axes, x: jax.Array, dy: jax.Array, factor: jax.Array) -> jax.Array:
    """The kernel's gradient for each shard of the batch. XLA would sum them first, and scale the sum in a kernel."""

    def product(x: jax.Array, dy: jax.Array, factor: jax.Array) -> jax.Array:
        return _gemm("it,pot->ipo", x, dy, factor)[None]

    if automatic_batch_shards() == 1:
        return product(x, dy, factor)
    mesh = jax.sharding.get_abstract_mesh()
    batch, rows, columns = partition_spec(("batch", *axes), without=mesh.manual_axes)
    return jax.shard_map(
        product,
        in_specs=(PartitionSpec(rows, batch), PartitionSpec(None, columns, batch), PartitionSpec()),
        out_specs=PartitionSpec(batch, rows, None, columns),
        axis_names=set(mesh.auto_axes),
        check_vma=False,
    )(x, dy, factor)


def _padded_on_each_device(partial_sums: jax.Array, rows: int) -> jax.Array:
    """With rows of zeros, which XLA never stores, after each device's own."""
    shards = automatic_batch_shards()
    by_device = partial_sums.reshape(shards, -1, partial_sums.shape[1])
    padding = rows // shards - by_device.shape[1]
    return constrain(jnp.pad(by_device, [(0, 0), (0, padding), (0, 0)]).reshape(rows, -1), "batch", None)


@functools.partial(jax.jit, static_argnums=0)
def _sharded_norm_gradient(interpret: bool, *operands: jax.Array) -> tuple[jax.Array, jax.Array]:
    kernel: Any = norm_gradient.norm_gradient
    if interpret:
        kernel = interpreter.interpreted(kernel, blocks=interpreter.BLOCKS)
    mesh = jax.sharding.get_abstract_mesh()
    if mesh.auto_axes:
        rows = partition_spec(("batch",), without=mesh.manual_axes)
        in_specs = rows, rows, rows, PartitionSpec(), rows
        kernel = jax.shard_map(
            kernel, in_specs=in_specs, out_specs=rows, axis_names=set(mesh.auto_axes), check_vma=False
        )
    return kernel(*operands)
