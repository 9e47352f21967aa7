"""The inputs and the tolerance of every attention kernel's check: ours, cuDNN's and Transformer Engine's.

Shapes: B sequences, H heads, D head size.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from t5x_te.backends.attention import AttentionKernel, Bias, Mask, Projections, UnfusedAttention
from t5x_te.backends.checks.measure import relative_error
from t5x_te.backends.checks.verdicts import AttentionCheck
from t5x_te.backends.fused import LONGEST_WITH_BIAS, AttentionShape
from t5x_te.backends.selection import select_backend
from t5x_te.backends.settings import BackendSettings
from t5x_te.backends.t5_attention import T5Attention
from t5x_te.backends.workload import Workload
from t5x_te.kernels.attention_inputs import BLOCK
from t5x_te.parallel.mesh import MeshSettings, make_mesh

# Of one tile's L2 error, over a typical tile of its sequence. Rounding gives under 0.02, and a lost tile over 0.1.
TOLERANCE = 0.05

_RESULTS = ("output", "query gradient", "key gradient", "value gradient", "bias gradient")
_TIMED_LAYERS = 3  # As in a model, they share the bias and the masks.
_MOST_SCORES = 256 << 20  # in one attention, so that a check fits in the memory that a run leaves free
_PREDICTION_SEQUENCES = 32
_PREDICTION_LENGTHS = (512, 128)
_DISTINCT_SEQUENCES = 4  # Those of a larger batch repeat, as drawing their values would take seconds.
# (examples, share filled). In cross-attention some queries have no keys, and some padding faces a full sequence.
_KEY_LAYOUTS = [(1, 1.0), (3, 1.0), (7, 0.7), (0, 0.0)]
_CROSS_QUERY_LAYOUTS = [(1, 1.0), (3, 0.9), (8, 0.7), (2, 0.5)]


class Example(NamedTuple):
    """One attention's operands for each of some layers, and its output's gradient. bfloat16 holds all their values."""

    layers: list[Projections]
    bias: Bias | None
    mask: Mask
    d_out: jax.Array


class AttentionSubject:
    """Our attention kernel, as a `checker.Subject`."""

    def __init__(self, check: AttentionCheck, interpreted: bool) -> None:
        self._check = check
        self._kernel = T5Attention(interpreted)
        # Our kernel reads segment ids either way, so one packed batch stands for all of prediction's.
        self._workload = check.workload
        if not check.workload.lengths:
            self._workload = dataclasses.replace(check.workload, lengths=_PREDICTION_LENGTHS, packed=True)

    def errors(self) -> Iterator[str]:
        yield from attention_errors(self._kernel, self._workload)
        if not _same_bits(self._run(self._kernel), self._run(self._kernel)):
            yield "two runs of it gave different bits"

    def ours(self) -> Callable[[], Any]:
        return functools.partial(self._run, self._kernel)

    def fallback(self) -> Callable[[], Any] | None:
        if max(self._workload.lengths) > LONGEST_WITH_BIAS:
            return None
        settings = BackendSettings(use_te=self._check.use_te, fused_kernels=False)
        backend = select_backend(settings, make_mesh(MeshSettings(), jax.devices()[:1]), self._workload)

        def run() -> Any:
            with backend.tracing():
                return self._run(backend.attention)

        return run

    def kernels_alone(self) -> dict[str, Any]:
        return {}

    def _run(self, kernel: AttentionKernel) -> list[Any]:
        workload = self._workload
        return [both_passes(kernel, workload.dtype, workload.training, each) for each in self._timed_examples]

    @functools.cached_property
    def _timed_examples(self) -> list[Example]:
        """A batch like the run's own, for each attention."""
        workload = self._workload
        longest = max(workload.lengths)
        sequences = workload.matmuls.sequences if workload.matmuls else _PREDICTION_SEQUENCES
        sequences = min(sequences, max(_MOST_SCORES // (workload.num_heads * longest**2), 1))
        ids = timed_segment_ids(workload, sequences)
        layers = 1 if self._kernel.interpreted or longest > LONGEST_WITH_BIAS else _TIMED_LAYERS
        shapes = workload.attentions().values()
        return [example(workload, shape, ids[shape.queries], ids[shape.keys], layers) for shape in shapes]


@jax.jit
def _same_bits(first: Any, second: Any) -> jax.Array:
    return jnp.array(jax.tree.leaves(jax.tree.map(jnp.array_equal, first, second))).all()


def attention_errors(kernel: AttentionKernel, workload: Workload) -> Iterator[str]:
    """The results that are too far from float32's, the worst first."""
    distances = distances_from_reference(kernel, workload)
    for name in sorted(distances, key=distances.__getitem__, reverse=True):
        if distances[name] > TOLERANCE:
            yield f"{name} is {distances[name]:.2g} away from the reference, where {TOLERANCE} is allowed"


def distances_from_reference(kernel: AttentionKernel, workload: Workload) -> dict[str, float]:
    """For each result of each attention, at the workload's own lengths."""
    distances = {}
    rng = np.random.default_rng(0)
    for attention, shape in workload.attentions_to_check().items():
        queries, keys = checked_segment_ids(rng, shape)
        heads = min(shape.heads, max(_MOST_SCORES // 16 // (shape.queries * shape.keys), 2))
        logit_stds = np.array([1, kernel.checked_logit_std, 1, 1])
        given = example(workload, shape._replace(heads=heads), queries, keys, logit_stds=logit_stds)
        for result, distance in _distances(kernel, workload, given, _sees_a_key(queries, keys)).items():
            distances[f"{attention}'s {result}"] = distance
    return distances


def _distances(kernel: AttentionKernel, workload: Workload, given: Example, sees_a_key: np.ndarray) -> dict[str, float]:
    actual = as_results(both_passes(kernel, workload.dtype, workload.training, given))
    with jax.default_matmul_precision("highest"):
        expected = as_results(both_passes(UnfusedAttention(), "float32", workload.training, given))
    # Padding, or a query with no keys, may get any finite output. A NaN would still reach the weights' gradients.
    actual[0] = actual[0] * sees_a_key
    expected[0] = expected[0] * sees_a_key
    # Where each query sees one key, the true gradient is zero and cannot be the yardstick.
    typical_output = _typical(_tile_norms(expected[0], workload.head_dim))
    least_size = np.maximum(min(workload.query_scale, 1) / 4 * typical_output, 1e-3)

    distances = {}
    for name, got, wanted in zip(_RESULTS, actual, expected, strict=False):
        if name == "bias gradient":
            distances[name] = relative_error(got, wanted)
            continue
        # One wrong tile among thousands would be lost in the error of the whole.
        size = np.maximum(_typical(_tile_norms(wanted, workload.head_dim)), least_size)
        by_tile = _tile_norms(got - wanted, workload.head_dim) / size
        distances[name] = float(np.nan_to_num(by_tile, nan=np.inf, posinf=np.inf).max())
    return distances


def _sees_a_key(queries: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """[B, length, 1], from segment ids."""
    return ((queries > 0) & (queries <= keys.max(1, keepdims=True)))[..., None]


def _tile_norms(x: np.ndarray, head_dim: int) -> np.ndarray:
    """[B, length, H * D] -> [B, tiles, H]"""
    x = np.pad(x, [(0, 0), (0, -x.shape[1] % BLOCK), (0, 0)])
    return np.linalg.norm(x.reshape(len(x), x.shape[1] // BLOCK, BLOCK, -1, head_dim), axis=(2, 4))


def _typical(norms: np.ndarray) -> np.ndarray:
    return np.sqrt(np.square(norms).mean((1, 2), keepdims=True))


def checked_segment_ids(rng: np.random.Generator, shape: AttentionShape) -> tuple[np.ndarray, np.ndarray]:
    """Those of the queries and of the keys, in sequences that are full, partly filled and empty."""
    keys = segment_ids(rng, shape.keys, _KEY_LAYOUTS)
    queries = keys if shape.bias else segment_ids(rng, shape.queries, _CROSS_QUERY_LAYOUTS)
    return (queries, keys) if shape.packed else (np.sign(queries), np.sign(keys))


def timed_segment_ids(workload: Workload, sequences: int) -> dict[int, np.ndarray]:
    """Those of full sequences, by their length."""
    examples = workload.examples_per_sequence if workload.packed else 1
    rng = np.random.default_rng(0)
    return {length: segment_ids(rng, length, [(examples, 1.0)] * sequences) for length in workload.lengths}


def segment_ids(rng: np.random.Generator, length: int, layouts: list[tuple[int, float]]) -> np.ndarray:
    """A sequence for each (examples, share filled). The examples vary in length as sentences do."""
    ids = np.zeros((len(layouts), length), np.int32)
    for sequence, (count, share) in zip(ids, layouts, strict=True):
        filled = int(share * length)
        if count := min(count, filled):
            sizes = 1 + rng.multinomial(filled - count, rng.dirichlet([6] * count))
            sequence[:filled] = np.repeat(np.arange(1, count + 1), sizes)
    return ids


def example(
    workload: Workload,
    shape: AttentionShape,
    queries: np.ndarray,
    keys: np.ndarray,
    layers: int = 1,
    logit_stds: np.ndarray | float = 1.0,
) -> Example:
    """For these segment ids. `logit_stds` is the standard deviation of each sequence's logits."""
    rng = np.random.default_rng(0)

    def normal(ids: np.ndarray, parts: int, scale: Any = 1.0) -> np.ndarray:
        sequences, length = ids.shape
        drawn = min(sequences, _DISTINCT_SEQUENCES), length, parts, shape.heads * shape.head_dim
        values = rng.standard_normal(drawn, np.float32) * np.reshape(scale, (-1, 1, 1, 1))
        return values.astype(jnp.bfloat16)[np.arange(sequences) % _DISTINCT_SEQUENCES]

    q = normal(queries, 1, logit_stds / workload.query_scale / math.sqrt(shape.head_dim))
    kv = normal(keys, 2)
    if not workload.fused_projections:
        arrays = [q, *np.split(kv, 2, axis=2)]
    elif shape.bias:  # Self-attention has one projection for all three.
        arrays = [np.concatenate([q, kv], axis=2)]
    else:
        arrays = [q, kv]

    keep_rate = 1 - workload.matmuls.dropout_rate if workload.matmuls else 1.0
    kept = jax.device_put(rng.random((*keys.shape, shape.heads, 1)) < keep_rate) if keep_rate < 1 else None
    # Any buckets will do, as long as neighbouring offsets differ and the two far ones have their own.
    buckets = (0, *rng.integers(1, 31, 2 * workload.bias_limit - 1).tolist(), 31)
    bias = None
    if shape.bias:
        bias = Bias(jax.device_put(rng.normal(0, 2, (shape.heads, 32)).astype(np.float32)), buckets)
    # What a query without keys gives does not matter, so it has no gradient.
    d_out = np.where(_sees_a_key(queries, keys), normal(queries, 1)[:, :, 0], jnp.bfloat16.dtype.type(0))
    projections = [
        Projections(tuple(jax.device_put(arrays)), shape.head_dim, workload.query_scale, kept, keep_rate)
        for _ in range(layers)
    ]
    mask = Mask(jax.device_put(queries), jax.device_put(keys), shape.causal, shape.packed)
    return Example(projections, bias, mask, jax.device_put(d_out))


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def both_passes(kernel: AttentionKernel, dtype: str, gradients: bool, given: Example) -> tuple[Any, ...]:
    """Each layer's output and, if asked for, the gradients of each layer's arrays and of the bias."""
    mask = given.mask

    def attend(arrays: list[Any], bias: Bias | None) -> list[jax.Array]:
        prepared = bias and kernel.format_bias(bias, mask.keys.shape[1], mask.causal, given.layers[0].query_scale)
        layers = (layer.replace(arrays=x) for layer, x in zip(given.layers, arrays, strict=True))
        return [kernel.attend(layer, prepared, mask) for layer in layers]

    arrays = [tuple(x.astype(dtype) for x in layer.arrays) for layer in given.layers]
    if not gradients:
        return (attend(arrays, given.bias),)
    outputs, backward = jax.vjp(attend, arrays, given.bias)
    return outputs, *backward([given.d_out.astype(dtype)] * len(outputs))


def as_results(passes: tuple[Any, ...]) -> list[np.ndarray]:
    """The first layer's, in float32 and in the order of `_RESULTS`."""
    outputs, *gradients = jax.tree.map(lambda x: np.asarray(x, np.float32), passes)
    if not gradients:
        return [outputs[0]]
    d_arrays, d_bias = gradients
    d_qkv = [part for x in d_arrays[0] for part in np.moveaxis(x, 2, 0)]
    return [outputs[0], *d_qkv, *jax.tree.leaves(d_bias)]
