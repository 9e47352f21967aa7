"""Our own attention kernel, on any mesh and under differentiation.

Shapes: B sequences, Q queries, H heads, D head size, P parts, T tokens.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import PartitionSpec

from t5x_te.backends.attention import Bias, Mask, Projections
from t5x_te.kernels import attention_inputs, interpreter
from t5x_te.kernels.attention_inputs import (
    LENGTH_MULTIPLE,
    AttentionConfig,
    AttentionInputs,
    AttentionOutputs,
    Fp8AttentionOutputs,
    TiledBias,
    in_blocks,
    weighted_means,
)
from t5x_te.kernels.operands import Fp8Operand
from t5x_te.parallel.mesh import automatic_batch_shards, constrain, partition_spec


@dataclasses.dataclass(frozen=True)
class T5Attention:
    """The `AttentionKernel` of `kernels.attention`: for bfloat16 and `HEAD_SIZES`, on Hopper or `interpreted`."""

    interpreted: bool = False
    name: str = "t5"

    length_multiple: ClassVar[int] = LENGTH_MULTIPLE
    checked_logit_std: ClassVar[float] = 25.0  # Logits then reach 100.

    def format_bias(self, bias: Bias, length: int, causal: bool, query_scale: float) -> TiledBias:
        """The tiled bias. Each batch shard has a copy of the diagonals, so that their gradient is reduced only once."""
        offsets = attention_inputs.diagonal_offsets(length, bias.limit, causal)
        diagonals = bias.at(offsets.ravel()).reshape(-1, *offsets.shape)
        copies = constrain(jnp.broadcast_to(diagonals, (automatic_batch_shards(), *diagonals.shape)), "batch", "heads")
        return attention_inputs.tiled_bias(diagonals, causal, query_scale)._replace(diagonals=copies)

    def attend(self, projections: Projections, bias: TiledBias | None, mask: Mask) -> jax.Array:
        config, inputs = kernel_arguments(projections, bias, mask)
        return _attend(self.interpreted, config, inputs)[:, : mask.queries.shape[1]]


def kernel_arguments(
    projections: Projections, bias: TiledBias | None, mask: Mask
) -> tuple[AttentionConfig, AttentionInputs]:
    """Here each of the inputs' arrays is [B, length, P, H * D], so that its heads can be sharded."""
    if mask.causal and bias is None:
        raise ValueError("The kernel finds causality in the bias, so causal attention needs one.")
    keep_mask = None
    keep_rate = 1.0
    if projections.keep_mask is not None:
        keep_mask = in_blocks(projections.keep_mask[..., 0].swapaxes(1, 2).astype(jnp.float32))
        keep_rate = projections.keep_rate
    if bias is not None and len(mask.queries) % len(bias.diagonals):  # Every device then takes all sequences.
        bias = bias._replace(diagonals=bias.diagonals[:1])
    query_ids, key_ids, ranges = attention_inputs.segments_and_ranges(mask.queries, mask.keys, mask.causal)
    inputs = AttentionInputs(kernel_arrays(projections.arrays), bias, keep_mask, query_ids, key_ids, ranges)
    return AttentionConfig(projections.head_dim, mask.causal, projections.query_scale, keep_rate), inputs


def kernel_arrays(arrays: Sequence[jax.Array]) -> tuple[jax.Array, ...]:
    return tuple(checkpoint_name(_padded(x), "projection") for x in arrays)


def inputs_gradient(d_arrays: tuple[jax.Array, ...], d_diagonals: jax.Array | None) -> AttentionInputs:
    no_gradient: Any = None
    d_bias = None if d_diagonals is None else TiledBias(d_diagonals, no_gradient, no_gradient)
    return AttentionInputs(d_arrays, d_bias, no_gradient, no_gradient, no_gradient, no_gradient)


def _padded(x: jax.Array) -> jax.Array:
    """x [B, length, ...] at a length that the kernels take."""
    return jnp.pad(x, [(0, 0), (0, -x.shape[1] % LENGTH_MULTIPLE), *[(0, 0)] * (x.ndim - 2)])


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _attend(interpret: bool, config: AttentionConfig, inputs: AttentionInputs) -> jax.Array:
    return _forward(interpret, config, False, inputs).out


def _attend_forward(interpret: bool, config: AttentionConfig, inputs: AttentionInputs) -> tuple[jax.Array, Any]:
    outputs = jax.tree.map(lambda x: checkpoint_name(x, "attention"), _forward(interpret, config, True, inputs))
    return outputs.out, (inputs, outputs)


def _attend_backward(interpret: bool, config: AttentionConfig, saved: Any, d_out: jax.Array) -> tuple[Any]:
    return (inputs_gradient(*_backward(interpret, config, *saved, d_out)),)


_attend.defvjp(_attend_forward, _attend_backward)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _forward(
    interpret: bool, config: AttentionConfig, for_gradients: bool, inputs: AttentionInputs
) -> AttentionOutputs:
    def on_device(inputs: AttentionInputs) -> AttentionOutputs:
        return _kernel("forward", interpret, config, for_gradients)(_kernel_inputs(inputs))

    specs = _Specs(inputs)
    return specs.on_each_device(on_device, (specs.inputs,), specs.outputs)(inputs)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _backward(
    interpret: bool, config: AttentionConfig, inputs: AttentionInputs, outputs: AttentionOutputs, d_out: jax.Array
) -> tuple[Any, Any]:
    def on_device(inputs: AttentionInputs, outputs: AttentionOutputs, d_out: jax.Array) -> tuple[Any, Any]:
        kernel = _kernel("backward", interpret, config)
        means = weighted_means(outputs.exact(), d_out, config.head_dim)
        d_arrays, sums = kernel(_kernel_inputs(inputs), outputs.log_totals, means, d_out)
        d_arrays = tuple(d.reshape(x.shape) for d, x in zip(d_arrays, inputs.arrays, strict=True))
        return d_arrays, _diagonals_gradient(sums)

    specs = _Specs(inputs)
    in_specs = specs.inputs, specs.outputs, specs.outputs.out
    return specs.on_each_device(on_device, in_specs, (specs.inputs.arrays, specs.by_head))(inputs, outputs, d_out)


@dataclasses.dataclass(frozen=True)
class Fp8Kernels:
    """Both passes of one attention, with their results as FP8 operands: [T, P, H * D] and transposed.

    Attributes:
      dtypes: Of the output, and of the arrays' gradients.
      lengths: Of the arrays, before any padding.
      amax_slots: How many partial results each device reports of an amax.
    """

    interpreted: bool
    config: AttentionConfig
    dtypes: tuple[str, str]
    lengths: tuple[int, ...]
    amax_slots: int

    @functools.partial(jax.jit, static_argnums=0)
    def forward(self, inputs: AttentionInputs, scale_inv: jax.Array) -> Fp8AttentionOutputs:
        def on_device(inputs: AttentionInputs, scale_inv: jax.Array) -> Fp8AttentionOutputs:
            kernel = _kernel("forward_fp8", self.interpreted, self.config, self.dtypes[0])
            outputs = kernel(_kernel_inputs(inputs), scale_inv)
            return outputs._replace(operand=self._operand(outputs.operand, self.lengths[0]))

        specs = _Specs(inputs)
        out_specs = Fp8AttentionOutputs(specs.operand, specs.by_head, specs.outputs.out)
        return specs.on_each_device(on_device, (specs.inputs, PartitionSpec()), out_specs)(inputs, scale_inv)

    @functools.partial(jax.jit, static_argnums=0)
    def backward(
        self,
        inputs: AttentionInputs,
        log_totals: jax.Array,
        scaled: jax.Array,
        d_out: jax.Array,
        out_scale_inv: jax.Array,
        scale_invs: tuple[jax.Array, ...],
    ) -> tuple[tuple[Fp8Operand, ...], jax.Array | None]:
        """The gradients of the arrays and of the bias's diagonals. `out_scale_inv` is what `forward` was given."""

        def on_device(
            inputs: AttentionInputs, log_totals: jax.Array, scaled: jax.Array, d_out: jax.Array, *all_scale_invs: Any
        ) -> tuple[Any, Any]:
            out_scale_inv, scale_invs = all_scale_invs
            kernel = _kernel("backward_fp8", self.interpreted, self.config, self.dtypes[1])
            means = weighted_means(scaled.astype(jnp.float32) * out_scale_inv, d_out, self.config.head_dim)
            operands, sums = kernel(_kernel_inputs(inputs), log_totals, means, d_out, scale_invs)
            return tuple(map(self._operand, operands, self.lengths)), _diagonals_gradient(sums)

        specs = _Specs(inputs)
        joined = specs.outputs.out
        in_specs = specs.inputs, specs.by_head, joined, joined, PartitionSpec(), PartitionSpec()
        out_specs = (specs.operand,) * len(scale_invs), specs.by_head
        on_mesh = specs.on_each_device(on_device, in_specs, out_specs)
        return on_mesh(inputs, log_totals, scaled, _padded(d_out), out_scale_inv, scale_invs)

    def _operand(self, written: Fp8Operand, length: int) -> Fp8Operand:
        """What a kernel wrote, in a matmul's shapes. A length that is not in whole blocks costs a copy."""
        sequences, _, parts, _ = written.amax.shape
        tokens = sequences * length
        values = written.values[:, :length].reshape(tokens, parts, -1)
        transposed = written.transposed.reshape(parts, values.shape[2], sequences, -1)[..., :length]
        amax = jnp.pad(written.amax.ravel(), (0, -written.amax.size % self.amax_slots))
        amax = amax.reshape(-1, self.amax_slots).max(0, keepdims=True)
        return Fp8Operand(values, transposed.reshape(parts, -1, tokens), amax)


def _diagonals_gradient(sums: jax.Array | None) -> jax.Array | None:
    """That of this device's copy, from the sums of its sequences' query blocks."""
    return None if sums is None else sums.sum((0, 2))[None]


def _kernel(name: str, interpret: bool, *settings: Any) -> Callable[..., Any]:
    from t5x_te.kernels import attention  # Mosaic's names differ in other versions of JAX.

    kernel = getattr(attention, name)
    if interpret:
        return interpreter.interpreted(kernel, *settings)
    return functools.partial(kernel, *settings)


def _kernel_inputs(inputs: AttentionInputs) -> AttentionInputs:
    """One device's inputs with their parts merged into one axis, and its one copy of the bias's diagonals."""
    bias = inputs.bias
    if bias is not None:
        bias = bias._replace(diagonals=bias.diagonals[0])
    return inputs._replace(arrays=tuple(x.reshape(*x.shape[:2], -1) for x in inputs.arrays), bias=bias)


class _Specs:
    """The partition specs of the kernels' operands. Left to XLA, every device would first gather the whole batch."""

    def __init__(self, inputs: AttentionInputs) -> None:
        self._mesh = jax.sharding.get_abstract_mesh()
        batch = None if len(inputs.arrays[0]) % automatic_batch_shards() else "batch"
        spec: Any = functools.partial(partition_spec, without=self._mesh.manual_axes)
        by_sequence = spec((batch,))
        joined = spec((batch, None, "heads"))
        self.by_head = spec((batch, "heads"))
        bias = None
        if inputs.bias is not None:
            bias = TiledBias(self.by_head, spec(("heads",)), spec(("heads",)))
        self.inputs = AttentionInputs(
            spec((batch, None, None, "heads")), bias, self.by_head, by_sequence, by_sequence, by_sequence
        )
        self.outputs = AttentionOutputs(joined, self.by_head, joined)
        by_device: Any = PartitionSpec(self._mesh.auto_axes)
        self.operand = Fp8Operand(joined, spec((None, "heads", batch)), by_device)

    def on_each_device(self, function: Callable[..., Any], in_specs: Any, out_specs: Any) -> Callable[..., Any]:
        if not (axes := set(self._mesh.auto_axes)):
            return function
        return jax.shard_map(function, in_specs=in_specs, out_specs=out_specs, axis_names=axes, check_vma=False)
