"""An architecture, the options it runs under and a backend, as one value that `jit` can close over."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from t5x_te.backends.base import FP8_COLLECTION, Backend
from t5x_te.backends.xla_fp8 import QUANTIZED, XlaFp8Backend
from t5x_te.model import fp8_operands, layout
from t5x_te.model.architecture import Architecture
from t5x_te.model.gradient_slots import with_norm_slots
from t5x_te.model.layer_order import is_paced
from t5x_te.model.lora import Lora, WithAdapters, arrange_factors, factor_specs
from t5x_te.model.network import T5
from t5x_te.model.options import ModelOptions
from t5x_te.model.parameters import Parameter, Tree, flatten, parameter_specs, unflatten
from t5x_te.parallel.mesh import sharding, stored_axes


@dataclasses.dataclass(frozen=True)
class Model:
    """A T5 model, without its arrays. Its methods take those as three trees.

    `params` is T5X's tree in float32. `weights` is the same, arranged and cast for computing. `fp8` is the state of
    delayed scaling, always stacked by layer, and empty under any other recipe.

    Attributes:
      lora: The adapters, whose factors are among `params`.
      frozen: The parameters that do not train. They are left out of `params`, and kept arranged like `weights`.
    """

    architecture: Architecture
    options: ModelOptions  # resolved
    backend: Backend
    lora: Lora = ()
    frozen: frozenset[str] = frozenset()

    @property
    def specs(self) -> dict[str, Parameter]:
        """Every parameter by its path, frozen ones and adapters' factors included."""
        return parameter_specs(self.architecture) | factor_specs(self.lora, self.architecture)

    @property
    def trained_specs(self) -> dict[str, Parameter]:
        return {name: spec for name, spec in self.specs.items() if name not in self.frozen}

    @property
    def trains_encoder(self) -> bool:
        """Whether the backward pass has to go through the encoder."""
        return any(not name.startswith("decoder/") for name in self.trained_specs)

    @contextlib.contextmanager
    def tracing(self) -> Iterator[None]:
        """The context in which the network and its loss are traced, backward pass included."""
        with contextlib.ExitStack() as stack:
            if self.options.dtype == "float32":  # By default a GPU multiplies float32 in TF32, which has 10 bits.
                stack.enter_context(jax.default_matmul_precision("highest"))
            stack.enter_context(self.backend.tracing())
            yield

    def apply(
        self, weights: Tree, fp8: Tree, method: Callable[..., Any], *args: Any, dropout_key: jax.Array | None = None
    ) -> Any:
        """Calls a method of `T5`, or any function of a bound `T5`. Dropout is off without a key."""
        options = self.options
        rngs = {}
        if dropout_key is None:
            options = dataclasses.replace(options, dropout_rate=0.0)
        else:
            rngs["dropout"] = dropout_key
        if not options.scan_layers:
            cast_once = "dense" in self.backend.fused
            fp8 = fp8_operands.unstack_with_one_memory_scale(fp8) if cast_once else layout.unstack_layers(fp8)
        if self.backend.fused and not options.scan_layers:
            weights = with_norm_slots(weights)
        variables = {"params": weights, FP8_COLLECTION: fp8}
        backend: Any = WithAdapters(self.backend) if self.lora else self.backend
        with self.tracing():
            return T5(self.architecture, options, backend).apply(variables, *args, rngs=rngs, method=method)

    def arrange(self, params: Tree) -> Tree:
        """`params` as the network's variables, not yet cast or sharded. The map is linear."""
        weights = layout.arrange(self.architecture, self.options, params)
        factors = arrange_factors(self.lora, self.architecture, self.options, params)
        return layout.add(weights, factors)

    @jax.named_scope("weights")
    def weights(self, params: Tree) -> Tree:
        """`params` arranged, cast and gathered for computing, under `jit`. `layout.add` adds any frozen weights."""
        return self._gathered(layout.cast_kernels(self.arrange(params), self.options.dtype))

    @jax.named_scope("weights")
    def step_weights(self, params: Tree, fp8: Tree, microbatches: int) -> tuple[Tree, Tree]:
        """`weights`, and FP8 operands of the layers' kernels to `layout.add` to them, where those save work.

        A device then quantises only its own shard, once for all microbatches, and the kernels are gathered in FP8.
        Frozen kernels are left to their modules, as operands that last the whole step would double their memory.
        """
        arch = self.architecture
        options = self.options
        if microbatches == 1 and is_paced(jax.sharding.get_abstract_mesh(), options, self.backend):
            return self._gathered(layout.cast_kernels(self.arrange(params), options.dtype), by_layer=True), {}
        # Transformer Engine's modules quantise for themselves, and under current scaling no scale is known ahead.
        takes_operands = isinstance(self.backend, XlaFp8Backend) and self.has_fp8_state
        if not takes_operands or _optimizer_shards() == microbatches == 1:
            return self.weights(params), {}
        arranged = self.as_stored(layout.cast_kernels(self.arrange(params), options.dtype))
        frozen = layout.variables(arch, options, holding=self.frozen)
        values, amax = fp8_operands.quantize_kernels(arranged, fp8, without=frozen)
        gathered = flatten(self._gathered(unflatten(flatten(arranged) | values)))
        operands = {path + QUANTIZED: fp8_operands.kernel_operand(gathered[path], amax[path]) for path in values}
        unread = flatten(layout.constrain_arranged(arch, options, arranged))
        return unflatten(gathered | {path: unread[path] for path in values}), unflatten(operands)

    def _gathered(self, arranged: Tree, by_layer: bool = False) -> Tree:
        """If `by_layer`, most kernels are left for `layer_order` to gather."""
        arch = self.architecture
        options = self.options
        if _optimizer_shards() == 1:
            return layout.constrain_arranged(arch, options, arranged)
        # The embedding is only ever read in `dtype`, so it is gathered in that too.
        arranged = self.as_stored(_with_embedding_in(options.dtype, arranged))
        if by_layer:
            return _with_embedding_in("float32", layout.gather_first_layer(arch, options, arranged))
        return _with_embedding_in("float32", layout.gather_first_layers_first(arch, options, arranged))

    def as_stored(self, arranged: Tree) -> Tree:
        """Arranged weights or their gradients, sharded as `params` are."""
        return layout.constrain_arranged(self.architecture, self.options, arranged, stored=True)

    def for_inference(self, has_fp8_scales: bool) -> "Model":
        """`for_evaluation`, with unrolled layers as decoding needs, and no dropout, remat or sequence parallelism."""
        options = dataclasses.replace(self.options, dropout_rate=0.0, scan_layers=False, remat_policy="none")
        model = self.for_evaluation(has_fp8_scales)
        backend = dataclasses.replace(model.backend, sequence_parallel=False)
        return dataclasses.replace(model, options=options, backend=backend)

    def for_evaluation(self, has_fp8_scales: bool) -> "Model":
        """The model without our FP8 kernels. If training left no FP8 scales, it uses current scaling."""
        model = dataclasses.replace(self, backend=self.backend.without_fused_kernels())
        return model if has_fp8_scales else model.with_stateless_fp8()

    def with_stateless_fp8(self) -> "Model":
        if not self.has_fp8_state:
            return self
        settings = dataclasses.replace(self.backend.settings, scaling="current")
        return dataclasses.replace(self, backend=dataclasses.replace(self.backend, settings=settings))

    @property
    def has_fp8_state(self) -> bool:
        return self.backend.settings.enable_fp8 and self.backend.settings.scaling == "delayed"

    def initial_fp8(self) -> Tree:
        """A fresh FP8 state, whose shapes come from tracing the network."""
        if not self.has_fp8_state or not self.architecture.num_decoder_layers:
            return {}
        options = dataclasses.replace(self.options, dropout_rate=0.0, scan_layers=True, remat_policy="none")
        names = ("encoder_input_tokens", "decoder_input_tokens", "decoder_target_tokens")
        mesh = jax.sharding.get_abstract_mesh()
        features = dict.fromkeys(names, jax.ShapeDtypeStruct((max(mesh.size, 1), 128), jnp.int32))
        with self.tracing():
            network = T5(self.architecture, options, self.backend.without_fused_kernels())
            shapes = jax.eval_shape(lambda batch: network.init(jax.random.key(0), batch), features)
        return fresh_fp8(nn.unbox(shapes[FP8_COLLECTION]))

    def param_shardings(self, mesh: Mesh) -> Tree:
        specs = self.trained_specs.items()
        return unflatten({name: sharding(mesh, *stored_axes(mesh, spec.shape, spec.axes)) for name, spec in specs})


def _optimizer_shards() -> int:
    return jax.sharding.get_abstract_mesh().shape.get("optimizer", 1)


def _with_embedding_in(dtype: str, weights: Tree) -> Tree:
    return {name: value.astype(dtype) if name == "embedding" else value for name, value in weights.items()}


def fresh_fp8(like: Tree) -> Tree:
    """An FP8 state shaped like `like`, as NumPy arrays: scales of one and amax histories of zeros."""
    fresh = {}
    for name, x in flatten(like).items():
        value = 1.0 if name.endswith("_scale") else 0.0
        fresh[name] = np.full(x.shape, value, np.float32)
    return unflatten(fresh)
