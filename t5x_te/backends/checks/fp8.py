"""The inputs and tolerances of our FP8 modules' checks: each kernel against plain JAX, then the module against XLA."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp

from t5x_te.backends.base import FP8_COLLECTION, MLP_GEMM, Backend, with_residual
from t5x_te.backends.checks.verdicts import Fp8Check
from t5x_te.backends.fused_fp8 import FusedFp8Backend
from t5x_te.backends.settings import BackendSettings
from t5x_te.backends.workload import Matmuls
from t5x_te.backends.xla_fp8 import FORWARD_DTYPE, gradient_dtype
from t5x_te.kernels import interpreter, norm_gradient
from t5x_te.kernels.checks import GemmCase, QuantizeCase, noise
from t5x_te.kernels.mlp_gemm import mlp_gemm
from t5x_te.kernels.operands import ElementwiseOp, reference_gemm, reference_operand
from t5x_te.kernels.quantize import quantize

# Of the relative L2 distance from XLA's path. Rounding to FP8 at other points gives under 0.1, a lost term over 0.3.
_TOLERANCE = 0.15
_MOST_ELEMENTS = 96 << 20  # in a tensor, so that a check fits in the memory that a run leaves free
_EPSILON = 1e-6
# A kernel that is timed alone is launched until it has moved this much, within a limit.
_BYTES_TIMED = 1e9
_MOST_LAUNCHES = 16

Case = QuantizeCase | GemmCase
_KERNELS = {QuantizeCase: quantize, GemmCase: mlp_gemm}
_REFERENCES: dict[type, Callable[..., Any]] = {QuantizeCase: reference_operand, GemmCase: reference_gemm}


class ModuleCall(NamedTuple):
    """One use of a module: sequences of `length` tokens of `inward` features, to `features`."""

    length: int
    inward: int
    features: tuple[int, ...]


class Fp8Subject:
    """One kind of module, with the kernels that it launches, as a `checker.Subject`."""

    def __init__(self, check: Fp8Check, interpreted: bool) -> None:
        self._check = check
        self._interpreted = interpreted
        self._matmuls = within_memory(check.matmuls)
        self._module = "norm_mlp" if check.name == MLP_GEMM else check.name
        self._backend = FusedFp8Backend(_settings(check), emulated=interpreted, fused=(self._module, check.name))

    def errors(self) -> Iterator[str]:
        for case in kernel_cases(self._check):
            sources, unit = case.example()
            result = self._kernel(_KERNELS[type(case)], case.op, case.dtype)(sources, unit)
            if error := case.error(sources, unit, result):
                yield error
        if self._check.name.startswith("norm_") and norm_gradient.supports_width(self._matmuls.width):
            yield from self._norm_gradient_errors()
        yield from module_errors(self.ours()(), self.fallback()())

    def ours(self) -> Callable[[], Any]:
        return self._program(self._backend)

    def fallback(self) -> Callable[[], Any]:
        if self._check.name == MLP_GEMM:
            return self._program(dataclasses.replace(self._backend, fused=(self._module,)))
        return self._program(self._backend.without_fused_kernels())

    def kernels_alone(self) -> dict[str, tuple[int, list[Callable[[], Any]]]]:
        if not self._check.time_kernels:
            return {}
        programs = {}
        for case in kernel_cases(self._check):
            launches = 1 if self._interpreted else min(math.ceil(_BYTES_TIMED / case.least_bytes), _MOST_LAUNCHES)
            operands = [case.example()] * launches
            ours = self._kernel(_KERNELS[type(case)], case.op, case.dtype)
            plain = jax.jit(functools.partial(_REFERENCES[type(case)], case.op, case.dtype))
            programs[case.name] = launches, [_many_launches(each, operands) for each in (ours, plain)]
        return programs

    def _kernel(self, kernel: Any, *settings: Any) -> Callable[..., Any]:
        if not self._interpreted:
            return functools.partial(kernel, *settings)
        if kernel is mlp_gemm:  # Only the interpreter's own process has enough threads for it.
            return interpreter.interpreted(kernel, *settings, blocks=interpreter.BLOCKS)
        return functools.partial(kernel, *settings, blocks=interpreter.BLOCKS, interpret=True)

    def _norm_gradient_errors(self) -> Iterator[str]:
        """Token by token, as FP8's rounding would hide a wrong one in the module's check."""
        for length in set(self._matmuls.lengths):
            operands = norm_gradient.example(self._matmuls.sequences * length, self._matmuls.width)
            if error := norm_gradient.error(operands, self._kernel(norm_gradient.norm_gradient)(*operands)):
                yield error

    def _program(self, backend: Backend) -> Callable[[], Any]:
        return functools.partial(_both_passes, self._module, backend, self._matmuls, self._examples)

    @functools.cached_property
    def _examples(self) -> list[dict[str, Any]]:
        return _examples(self._module, self._backend.without_fused_kernels(), self._matmuls)


def _settings(check: Fp8Check) -> BackendSettings:
    return BackendSettings(use_te=False, enable_fp8=True, fp8_format=check.fp8_format)


def module_errors(actual: list[Any], expected: list[Any]) -> Iterator[str]:
    """Each list has the named results of some calls."""
    for path, distance in jax.tree.leaves_with_path(jax.device_get(_distances(actual, expected))):
        if not distance <= _TOLERANCE:
            name = jax.tree_util.keystr(path[1:], simple=True, separator=" ")
            yield f"{name} is {distance:.2g} off its fallback's"


@jax.jit
def _distances(actual: Any, expected: Any) -> Any:
    """Relative, in the L2 norm, for each leaf. The tensors are too large to compare on the host."""

    def distance(actual: jax.Array, expected: jax.Array) -> jax.Array:
        expected = expected.astype(jnp.float32).ravel()
        size = jnp.maximum(jnp.linalg.norm(expected), 1e-3 * math.sqrt(expected.size))
        return jnp.linalg.norm(actual.ravel() - expected) / size

    return jax.tree.map(distance, actual, expected)


def within_memory(matmuls: Matmuls) -> Matmuls:
    """With no more sequences than a check has room for."""
    widest = max(3 * matmuls.joined_kv, len(matmuls.activations) * matmuls.hidden, matmuls.width)
    most_sequences = max(_MOST_ELEMENTS // (max(matmuls.lengths) * widest), 1)
    return dataclasses.replace(matmuls, sequences=min(matmuls.sequences, most_sequences))


def _many_launches(implementation: Callable[..., Any], operands: list[Any]) -> Callable[[], Any]:
    """One program for all, as a call from Python takes longer than most of these kernels do.

    Each launch has arguments of its own, so XLA cannot merge them.
    """
    program = jax.jit(lambda operands: [implementation(*each) for each in operands])
    return functools.partial(program.lower(operands).compile(), operands)


def _calls(module: str, matmuls: Matmuls) -> list[ModuleCall]:
    """Those of an encoder and a decoder layer."""
    inputs, targets = matmuls.lengths
    width = matmuls.width
    joined = matmuls.joined_kv
    if module == "norm_mlp":
        return [ModuleCall(length, width, (len(matmuls.activations), matmuls.hidden)) for length in (inputs, targets)]
    if module == "norm_dense":
        self_attention = [ModuleCall(length, width, (3, joined)) for length in (inputs, targets)]
        return [*self_attention, ModuleCall(targets, width, (joined,))]
    attention_outputs = [ModuleCall(length, joined, (width,)) for length in (inputs, targets)]
    return [*attention_outputs, ModuleCall(inputs, width, (2, joined))]


def kernel_cases(check: Fp8Check) -> Sequence[Case]:
    """Each distinct launch of the check's own kernel, in the module's two passes."""
    return _gemm_cases(check) if check.name == MLP_GEMM else _quantize_cases(check)


def _gemm_cases(check: Fp8Check) -> list[GemmCase]:
    matmuls = within_memory(check.matmuls)
    dropout_masks = matmuls.sequences if matmuls.dropout_rate else 0
    forward = ElementwiseOp(matmuls.activations), FORWARD_DTYPE
    backward = ElementwiseOp(matmuls.activations, gradient=True), gradient_dtype(_settings(check))
    return [
        GemmCase(op, dtype, matmuls.sequences * length, matmuls.width, matmuls.hidden, dropout_masks)
        for length in dict.fromkeys(matmuls.lengths)
        for op, dtype in (forward, backward)
    ]


def _quantize_cases(check: Fp8Check) -> list[QuantizeCase]:
    matmuls = within_memory(check.matmuls)
    cast = ElementwiseOp()
    backward_dtype = gradient_dtype(_settings(check))
    has_norm = check.name != "dense"
    cases = []
    for length, inward, features in _calls(check.name, matmuls):
        tokens = matmuls.sequences * length
        outward = (1, *features)[-2:]
        cases.append(
            QuantizeCase(cast, FORWARD_DTYPE, (tokens, 1, inward), has_row_factors=has_norm, row_groups=int(has_norm))
        )
        cases.append(QuantizeCase(cast, FORWARD_DTYPE, (inward, *outward)))
        if check.name != "norm_mlp":
            cases.append(QuantizeCase(cast, backward_dtype, (tokens, *outward)))
            continue
        gates = (tokens, *outward)
        dropout_masks = matmuls.sequences if matmuls.dropout_rate else 0
        cases += [
            QuantizeCase(ElementwiseOp(matmuls.activations), FORWARD_DTYPE, gates, row_groups=dropout_masks),
            QuantizeCase(
                ElementwiseOp(matmuls.activations, gradient=True), backward_dtype, gates, row_groups=dropout_masks
            ),
            QuantizeCase(cast, FORWARD_DTYPE, (matmuls.hidden, 1, inward)),
            QuantizeCase(cast, backward_dtype, (tokens, 1, inward)),
        ]
    return list(dict.fromkeys(cases))


def _layer(module: str, backend: Backend, matmuls: Matmuls, call: ModuleCall) -> tuple[nn.Module, tuple[Any, ...]]:
    """The Flax module, and what it is called with after its input."""
    if module == "norm_mlp":
        deterministic = False
        return backend.norm_mlp(matmuls.hidden, matmuls.activations, matmuls.dropout_rate, _EPSILON), (deterministic,)
    axes = (None,) * (1 + len(call.features))
    if module == "norm_dense":
        return backend.norm_dense(call.features, axes, _EPSILON), ()
    return backend.dense(call.features, axes), ()


def example_variables(shapes: dict[str, Any]) -> dict[str, Any]:
    """Weights that keep every tensor's entries at about 1, and scales that lift those well into FP8's range."""

    def weight(seed: int, like: Any) -> jax.Array:
        values = noise(seed, like.shape)
        if like.ndim == 1:
            return 1 + values / 4
        return (values * len(like) ** -0.5).astype(jnp.bfloat16)

    def scale(path: Any, _: Any) -> jax.Array:
        return jnp.full((1, 1), 16.0 if path[-1].key.startswith("kernel") else 4.0)

    weights, structure = jax.tree.flatten(shapes["params"])
    return {
        "params": jax.tree.unflatten(structure, [weight(seed, like) for seed, like in enumerate(weights, 3)]),
        "fp8": jax.tree.map_with_path(scale, shapes[FP8_COLLECTION]),
    }


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _examples(module: str, backend: Backend, matmuls: Matmuls) -> list[dict[str, Any]]:
    """One for each call."""

    def example(call: ModuleCall) -> dict[str, Any]:
        layer, arguments = _layer(module, backend, matmuls, call)
        key = jax.random.key(0)
        x = noise(0, (matmuls.sequences, call.length, call.inward)).astype(jnp.bfloat16)
        y, variables = jax.eval_shape(lambda: layer.init_with_output({"params": key, "dropout": key}, x, *arguments))
        return {
            "x": x,
            "dy": noise(1, y.shape).astype(y.dtype),
            "d_residual": noise(2, x.shape).astype(x.dtype),
            **example_variables(variables),
        }

    return list(map(example, _calls(module, matmuls)))


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _both_passes(module: str, backend: Backend, matmuls: Matmuls, examples: list[dict[str, Any]]) -> list[Any]:
    def one_call(call: ModuleCall, example: dict[str, Any]) -> dict[str, Any]:
        layer, arguments = _layer(module, backend, matmuls, call)
        method = _without_residual if module == "dense" else with_residual

        def apply(x: jax.Array, params: Any, fp8: Any) -> Any:
            variables = {"params": params, FP8_COLLECTION: {name: stacked[0] for name, stacked in fp8.items()}}
            return layer.apply(variables, x, *arguments, rngs={"dropout": jax.random.key(2)}, method=method)

        (y, residual), backward = jax.vjp(apply, example["x"], example["params"], backend.fp8_variables(example["fp8"]))
        dx, d_params, measured = backward((example["dy"], None if residual is None else example["d_residual"]))
        amax = {name.removesuffix("_history"): x.max() for name, x in measured.items() if name.endswith("_history")}
        return {"the output": y, "the input's gradient": dx, "the gradient of": d_params, "the measured": amax}

    return list(map(one_call, _calls(module, matmuls), examples))


def _without_residual(layer: nn.Module, x: jax.Array) -> tuple[jax.Array, None]:
    return layer(x), None
