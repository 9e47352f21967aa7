"""The network, the model around it, its backend and its layout."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

from t5x_te.backends.settings import BackendSettings
from t5x_te.config.configurables.decoding import beam_search, decode_settings
from t5x_te.config.configurables.fields import fields_for, with_fields_of
from t5x_te.config.configurables.values import as_bool, as_dtype, as_optional_bool, call_reference, require_type
from t5x_te.config.configurables.vocabularies import as_vocabulary
from t5x_te.errors import UserError
from t5x_te.model.architecture import SPECIAL_IDS, Architecture
from t5x_te.model.options import ModelOptions
from t5x_te.parallel.mesh import MeshSettings
from t5x_te.runs.settings import ModelSettings
from t5x_te.training.losses import CrossEntropy

_T5X_SHAPE: dict[str, Any] = {
    "emb_dim": 512,
    "num_heads": 8,
    "head_dim": 64,
    "mlp_dim": 2048,
    "num_encoder_layers": 6,
    "num_decoder_layers": 6,
    "mlp_activations": ("relu",),
}


@dataclasses.dataclass(frozen=True)
class T5Config:
    """The network.

    Attributes:
      dimensions: The fields of `Architecture` that are set. The others are T5X's defaults, or the checkpoint's.
      default_vocab_size: A model file's. It holds unless the user, a checkpoint or a named vocabulary has another.
      default_scale_attn_logits: A recipe's, for new weights. A checkpoint keeps its own.
    """

    dimensions: dict[str, Any]
    options: ModelOptions
    default_vocab_size: int | None
    from_checkpoint: bool
    default_scale_attn_logits: bool = False

    def architecture(self) -> Architecture | None:
        """None where it is the checkpoint's: with `from_checkpoint`, or with no size for the embedding."""
        if self.from_checkpoint:
            return None
        vocab_size = self.dimensions.get("vocab_size", self.default_vocab_size)
        if vocab_size is not None:
            defaults: dict[str, Any] = _T5X_SHAPE | {"scale_attn_logits": self.default_scale_attn_logits}
            return Architecture(**(defaults | self.dimensions | {"vocab_size": vocab_size}))
        if shape := sorted(self.dimensions.keys() - {"scale_attn_logits"}):
            raise UserError(
                f"T5Config.{shape[0]} is set, but with no T5Config.vocab_size the whole architecture comes from the "
                "checkpoint. Remove it, or set T5Config.vocab_size too."
            )
        return None


@with_fields_of(Architecture, ModelOptions, except_for=[*SPECIAL_IDS, "separate_decoder_embedding"])
def t5_config(
    *,
    dtype: Any = "float32",
    dropout_rate: float = 0.1,
    scan_layers: bool | None = None,
    remat_policy: str | None = "auto",
    fuse_qkv_params: bool = True,
    default_vocab_size: int | None = None,
    from_checkpoint: bool = False,
    default_scale_attn_logits: bool = False,
    **fields: Any,
) -> T5Config:
    dimensions = {name: value for name, value in fields_for(Architecture, fields).items() if value is not None}
    for name in dimensions.keys() & {"logits_via_embedding", "scale_attn_logits", "relative_bias_per_layer"}:
        dimensions[name] = as_bool(f"T5Config.{name}", dimensions[name])
    options = ModelOptions(
        dtype=as_dtype(dtype),
        dropout_rate=dropout_rate,
        scan_layers=as_optional_bool("SCAN_LAYERS", scan_layers),
        remat_policy=remat_policy or "none",
        fuse_qkv_params=as_bool("FUSE_QKV", fuse_qkv_params),
        **fields_for(ModelOptions, fields),
    )
    return T5Config(dimensions, options, default_vocab_size, from_checkpoint, default_scale_attn_logits)


def transformer(config: T5Config) -> T5Config:
    return require_type("network.Transformer.config", config, T5Config, "@network.T5Config()")


@with_fields_of(BackendSettings, except_for=["use_te"])
def transformer_engine_config(**fields: Any) -> BackendSettings:
    """Whether Transformer Engine is used at all is up to the environment variable `ENABLE_TE`."""
    return BackendSettings(**fields)


@dataclasses.dataclass(frozen=True)
class AxisRules:
    """Two `parameter_partitioning_dims` split the weights over the data axis too, which is FSDP."""

    parameter_partitioning_dims: int = 1

    def __post_init__(self) -> None:
        if self.parameter_partitioning_dims not in (1, 2):
            raise UserError(f"parameter_partitioning_dims is {self.parameter_partitioning_dims!r}; use 1 or 2.")


@with_fields_of(MeshSettings, except_for=["model", "fsdp"])
def pjit_partitioner(
    num_partitions: int | None = None,
    model_parallel_submesh: Sequence[int] | None = None,
    logical_axis_rules: AxisRules | None = None,
    fsdp_size: int | None = None,
    **fields: Any,
) -> MeshSettings:
    rules = require_type(
        "PjitPartitioner.logical_axis_rules",
        logical_axis_rules or AxisRules(),
        AxisRules,
        "@partitioning.standard_logical_axis_rules(), and choose the layout with TP_SIZE and FSDP_SIZE",
    )
    if fsdp_size is None:
        fsdp_size = -1 if rules.parameter_partitioning_dims == 2 else 1
    if model_parallel_submesh:
        num_partitions = math.prod(model_parallel_submesh)
    return MeshSettings(1 if num_partitions is None else num_partitions, fsdp_size, **fields)


@dataclasses.dataclass(frozen=True)
class EncoderDecoderModel:
    module: T5Config
    input_vocabulary: Any
    output_vocabulary: Any
    optimizer_def: Any
    decode_fn: Any
    loss: CrossEntropy
    add_tokens: Sequence[str]


@with_fields_of(CrossEntropy, except_for=["normalizing_factor"])
def encoder_decoder_model(
    module: T5Config,
    input_vocabulary: Any = None,
    output_vocabulary: Any = None,
    optimizer_def: Any = None,
    decode_fn: Any = beam_search,
    loss_normalizing_factor: float | str | None = None,
    add_tokens: Sequence[str] | None = None,
    **fields: Any,
) -> EncoderDecoderModel:
    loss = CrossEntropy(normalizing_factor=loss_normalizing_factor, **fields)
    tokens = () if add_tokens is None else add_tokens
    return EncoderDecoderModel(module, input_vocabulary, output_vocabulary, optimizer_def, decode_fn, loss, tokens)


def model_settings(model: Any, partitioner: Any, te_config_cls: Any) -> ModelSettings:
    model = require_type("MODEL", model, EncoderDecoderModel, "@models.EncoderDecoderModel()")
    config = require_type("EncoderDecoderModel.module", model.module, T5Config, "@network.Transformer()")
    vocabulary = as_vocabulary(model.input_vocabulary)
    is_named = isinstance(model.input_vocabulary, str)
    is_same_name = is_named and model.input_vocabulary == model.output_vocabulary
    other = vocabulary if is_same_name else as_vocabulary(model.output_vocabulary)
    # Comparing their contents would download them, which `plan` has no need of.
    if repr(vocabulary) != repr(other) and vocabulary != other:
        raise UserError(
            "t5x_te cannot honour an EncoderDecoderModel.output_vocabulary that differs from input_vocabulary. "
            "Bind both to %VOCABULARY."
        )
    backend = te_config_cls or transformer_engine_config
    return ModelSettings(
        architecture=config.architecture(),
        vocabulary=vocabulary,
        scale_attn_logits=config.dimensions.get("scale_attn_logits"),
        options=config.options,
        backend=call_reference("te_config_cls", backend, BackendSettings, "@te_helper.TransformerEngineConfig"),
        mesh=require_type("partitioner", partitioner, MeshSettings, "@partitioning.PjitPartitioner()"),
        decoding=decode_settings(model.decode_fn),
        vocabulary_is_named=is_named,
        vocab_size_is_default="vocab_size" not in config.dimensions,
        dimensions=config.dimensions if config.from_checkpoint else {},
        add_tokens=model.add_tokens,
    )
