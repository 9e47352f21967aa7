"""Which weights train, and how the others are held: once, in the dtype and arrangement that the network reads."""

import dataclasses
import fnmatch
import functools
import math
from collections.abc import Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from t5x_te.errors import UserError, require_choice, require_count, require_number, suggest
from t5x_te.model import layout
from t5x_te.model.architecture import Architecture
from t5x_te.model.lora import Adapter, adaptable_backend, targeted
from t5x_te.model.model import Model
from t5x_te.model.parameters import (
    DECODER_EMBEDDING,
    EMBEDDING,
    OUTPUT_KERNEL,
    TOKEN_TABLES,
    Tree,
    count_parameters,
    flatten,
    unflatten,
    weight_table,
)
from t5x_te.parallel.mesh import sharding

# What an adapter can hold whole, by the names of transformers' modules.
_MODULES_TO_SAVE = {"shared": EMBEDDING, "embed_tokens": EMBEDDING, "lm_head": OUTPUT_KERNEL}


@dataclasses.dataclass(frozen=True)
class Tuning:
    """The user's choice of what trains. The LoRA settings and their defaults are PEFT's.

    Attributes:
      lora_rank: 0 trains the weights themselves.
      freeze: Shell patterns, each for whole parts of a weight's name. Under LoRA, what they match gets no adapter.
      lora_modules_to_save: The embedding or the output layer, to train whole beside the adapters.
    """

    lora_rank: int = 0
    lora_alpha: float = 8
    lora_targets: str | Sequence[str] = ("q", "v")
    freeze: Sequence[str] = ()
    lora_modules_to_save: Sequence[str] = ()

    def __post_init__(self) -> None:
        require_count("LORA_RANK", self.lora_rank, minimum=0)
        require_number("LORA_ALPHA", self.lora_alpha, minimum=1e-30)
        if not isinstance(self.lora_targets, str):
            object.__setattr__(self, "lora_targets", _string_list("LORA_TARGETS", self.lora_targets, "['q', 'v']"))
        patterns = [self.freeze] if isinstance(self.freeze, str) else self.freeze or ()
        object.__setattr__(self, "freeze", _string_list("FREEZE", patterns, "['encoder', 'token_embedder']"))
        modules = _string_list("LORA_MODULES_TO_SAVE", self.lora_modules_to_save or (), "['shared', 'lm_head']")
        for module in modules:
            require_choice("An entry of LORA_MODULES_TO_SAVE", module, _MODULES_TO_SAVE)
        object.__setattr__(self, "lora_modules_to_save", modules)
        if not self.lora_rank and modules:
            raise UserError("LORA_MODULES_TO_SAVE is set, but LORA_RANK is 0, which turns LoRA off. Set a rank.")
        if not self.lora_rank and (self.lora_alpha, self.lora_targets) != (Tuning.lora_alpha, Tuning.lora_targets):
            raise UserError("LORA_ALPHA or LORA_TARGETS is set, but LORA_RANK is 0, which turns LoRA off. Set a rank.")

    def also_saving(self, paths: Collection[str]) -> "Tuning":
        """The same, where LoRA also trains these weights whole. Without LoRA they train anyway."""
        if not self.lora_rank:
            return self
        modules = {module for module, path in _MODULES_TO_SAVE.items() if path in paths}
        return dataclasses.replace(self, lora_modules_to_save=sorted(modules.union(self.lora_modules_to_save)))

    def applied_to(self, model: Model) -> Model:
        arch = model.architecture
        frozen = {name for pattern in self.freeze for name in _matching(arch, pattern)}
        if self.lora_rank:
            kernels = (name for name in targeted(arch, self.lora_targets) if name not in frozen)
            lora = tuple(Adapter(name, self.lora_rank, self.lora_alpha) for name in kernels)
            whole = self._trained_whole(arch)
            if both := sorted(whole & frozen):
                raise UserError(
                    f"FREEZE matches {both[0]}, which has to train: for LORA_MODULES_TO_SAVE, for ADD_TOKENS, or "
                    "because the initial adapter holds it. Narrow FREEZE."
                )
            model = dataclasses.replace(model, lora=lora, frozen=frozenset(weight_table(arch).keys() - whole))
            model = dataclasses.replace(model, backend=adaptable_backend(model.backend))
        else:
            model = dataclasses.replace(model, frozen=frozenset(frozen))
        if not model.trained_specs or (self.lora_rank and not model.lora):
            fix = "Narrow FREEZE, or widen LORA_TARGETS" if self.lora_rank else "Narrow FREEZE"
            raise UserError(f"Nothing is left to train. {fix}.")
        return model

    def _trained_whole(self, arch: Architecture) -> set[str]:
        """A tied output layer is the embedding, and stays so."""
        paths = {_MODULES_TO_SAVE[module] for module in self.lora_modules_to_save}
        if paths and arch.logits_via_embedding:
            paths = {EMBEDDING}
        if EMBEDDING in paths and arch.separate_decoder_embedding:
            paths.add(DECODER_EMBEDDING)
        return paths


def trained_tables(model: Model) -> tuple[str, ...]:
    """The paths of the embedding and the output layer, where they train."""
    return tuple(name for name in TOKEN_TABLES if name in model.trained_specs)


def _string_list(setting: str, value: Any, example: str) -> tuple[str, ...]:
    if not isinstance(value, list | tuple | set) or not all(isinstance(text, str) for text in value):
        raise UserError(f"{setting} is {value!r}; give a list of names, such as {example}.")
    return tuple(sorted(value))


def _matching(arch: Architecture, pattern: str) -> list[str]:
    """The weights that a FREEZE pattern matches, by T5X's name or transformers'.

    It matches whole parts of a name, so `encoder` leaves out `encoder_decoder_attention`, and `layers_1` `layers_10`.
    """
    table = weight_table(arch)
    parts = pattern.strip("/.").replace(".", "/")
    spellings = {name: (name, f"{entry.hf_module}.weight".replace(".", "/")) for name, entry in table.items()}
    found = [name for name in table if any(fnmatch.fnmatchcase(f"/{x}/", f"*/{parts}/*") for x in spellings[name])]
    if not found:
        known = sorted({part for both in spellings.values() for part in "/".join(both).split("/")})
        raise UserError(
            f"{pattern!r} in FREEZE matches no weight. Give whole parts of names such as "
            f"encoder/layers_0/mlp/wo/kernel, with * or [0-3] for what varies.{suggest(pattern, known)}"
        )
    return found


def count_trained(model: Model) -> int:
    return sum(math.prod(spec.shape) for spec in model.trained_specs.values())


def describe_tuning(model: Model) -> list[str]:
    """Lines for the start-up summary; none where every weight trains."""
    if not model.frozen:
        return []
    count = count_trained(model)
    arch = model.architecture
    trained = f"{count:,} parameters ({100 * count / count_parameters(arch):.3g}% of the model)"
    if model.lora:
        first = model.lora[0]
        line = f"Trains: {trained}, as LoRA of rank {first.rank} and alpha {first.alpha:g} on {len(model.lora)} kernels"
        if tables := trained_tables(model):
            line += f", and all of {' and '.join(tables)}"
        return [line]
    lines = [f"Trains: {trained}; {len(model.frozen)} weights are frozen"]
    partly_frozen = [
        path
        for path, variable in _frozen_variables(model).items()
        if path.endswith("kernel") and not model.frozen.issuperset(variable.all_names)
    ]
    if partly_frozen:
        lines.append(
            f"Frozen and trained kernels are fused in {len(partly_frozen)} matmul(s), such as {partly_frozen[0]}, "
            "whose whole gradient is computed. FUSE_QKV=False and SCAN_LAYERS=False separate all but wi_0 and wi_1."
        )
    return lines


def _frozen_variables(model: Model) -> dict[str, layout.VariableLayout]:
    return layout.variables(model.architecture, model.options, holding=model.frozen)


def frozen_targets(model: Model, mesh: Mesh) -> dict[str, jax.ShapeDtypeStruct]:
    """The shape, dtype and sharding to restore each frozen parameter in. Norm scales and bias tables stay float32."""
    return {
        name: jax.ShapeDtypeStruct(
            spec.shape,
            model.options.dtype if name == EMBEDDING or name.endswith("kernel") else "float32",
            sharding=sharding(mesh, *spec.axes),
        )
        for name, spec in model.specs.items()
        if name in model.frozen
    }


def abstract_frozen(model: Model, mesh: Mesh) -> Tree:
    """The shapes, dtypes and shardings of `TrainState.frozen`."""
    specs = model.specs
    targets = frozen_targets(model, mesh)
    flat = {}
    for path, variable in _frozen_variables(model).items():
        dtype = next(targets[name].dtype for name in variable.all_names if name in targets)
        axes = variable.axes(lambda name: specs[name].axes)
        flat[path] = jax.ShapeDtypeStruct(variable.shape(specs), dtype, sharding=sharding(mesh, *axes))
    return unflatten(flat)


def arrange_frozen(model: Model, mesh: Mesh, params: dict[str, jax.Array]) -> Tree:
    """`TrainState.frozen`, from parameters by path. It removes each from `params`, so that none is held twice."""
    abstract = flatten(abstract_frozen(model, mesh))
    flat = {}
    for path, variable in _frozen_variables(model).items():
        parts = [params.pop(name) if name in model.frozen else None for name in variable.all_names]
        wanted = abstract[path]
        first = parts[0]
        if first is not None and (first.shape, first.dtype) == (wanted.shape, wanted.dtype):
            flat[path] = jax.device_put(first, wanted.sharding)
        else:
            join = _join_function(
                len(variable.names), variable.has_layers, variable.has_parts, wanted.dtype, wanted.sharding
            )
            flat[path] = join(parts).block_until_ready()
    return unflatten(flat)


@functools.lru_cache(maxsize=32)
def _join_function(layers: int, has_layers: bool, has_parts: bool, dtype: Any, where: jax.sharding.Sharding) -> Any:
    """A jitted function that joins a variable's parts, given None for each that trains. Layers reuse it."""

    def join(parts: list[jax.Array | None]) -> jax.Array:
        zeros = jnp.zeros_like(jax.tree.leaves(parts)[0])
        filled = [zeros if part is None else part for part in parts]
        joined = jnp.stack(filled).reshape(layers, -1, *zeros.shape)
        joined = joined.swapaxes(1, 2) if has_parts else joined[:, 0]
        if not has_layers:
            joined = joined[0]
        return joined.astype(dtype)

    return jax.jit(join, out_shardings=where)


def frozen_params(
    model: Model, mesh: Mesh, frozen: Tree, consume: bool = False, without: Collection[str] = ()
) -> dict[str, jax.Array]:
    """The frozen parameters by path: the inverse of `arrange_frozen`. `consume` frees each array once it is split."""
    flat = flatten(frozen)
    targets = {name: target for name, target in frozen_targets(model, mesh).items() if name not in without}
    params: dict[str, jax.Array] = {}
    for path, variable in layout.variables(model.architecture, model.options, holding=targets).items():
        parts = {name: part for name, part in variable.split(flat[path]).items() if name in targets}
        params |= jax.block_until_ready({name: jax.device_put(parts[name], targets[name].sharding) for name in parts})
        if consume and (variable.has_layers or variable.has_parts):
            flat[path].delete()
    return params


def rearranged(frozen: Tree, old: Model, new: Model, mesh: Mesh) -> Tree:
    """`old`'s frozen weights arranged for `new`, which may differ in `scan_layers`. The old arrays are freed."""
    if old.options.scan_layers == new.options.scan_layers:
        return frozen
    return arrange_frozen(new, mesh, frozen_params(old, mesh, frozen, consume=True))
