"""Compiles `infer`'s programs for absent GPUs, and counts one token of the decoding loop."""

import dataclasses
import functools
import logging
import math
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from t5x_te.backends.devices import compute_capability
from t5x_te.checkpoints.opening import open_checkpoint
from t5x_te.checkpoints.source import Checkpoint
from t5x_te.decoding import batch_size, fp8, programs
from t5x_te.decoding.batching import round_up
from t5x_te.decoding.generation_config import OwnDecoding, settled
from t5x_te.decoding.guide import Guide
from t5x_te.decoding.predictor import Predictor, cache_lengths, work_of
from t5x_te.decoding.search import Search
from t5x_te.decoding.settings import DecodeSettings
from t5x_te.decoding.weights import Weights, weights_from_params
from t5x_te.errors import UserError
from t5x_te.model import layout
from t5x_te.model.model import Model
from t5x_te.model.parameters import count_parameters, flatten, unflatten
from t5x_te.parallel.mesh import axis_sizes, batch_shards, make_mesh, sharding
from t5x_te.planning import hlo
from t5x_te.planning.compiling import plan_options
from t5x_te.planning.estimate import Estimate, Seconds, estimate_program
from t5x_te.planning.gpus import toolchain, tracing_for, usable_memory
from t5x_te.planning.planner import devices_for
from t5x_te.runs.build import build_model
from t5x_te.runs.predict.decoding import describe_decoding, prediction_decoding
from t5x_te.runs.resolving import require_decoder, resolve_architecture
from t5x_te.runs.settings import InferRun

logger = logging.getLogger(__name__)

NO_CHECKPOINT = "/unused"  # stands for a CHECKPOINT_PATH that the user has left unset

_USUAL_INPUT_LENGTH = 512
_NOT_ESTIMATED = "The estimate leaves out the encoder, and the host's check after each token of whether to go on."


class _TokenEstimate(Estimate):
    @property
    def host_seconds(self) -> Seconds:
        """The rate for the host is that of a training step, which returns to Python. The decoding loop does not."""
        return Seconds(0, 0, 0, 0)


@dataclasses.dataclass(frozen=True)
class PredictionPlan:
    """What XLA compiled. Counts are for one GPU, and one token of the whole batch with a full cache.

    Attributes:
      hypotheses: Beams or samples for each input.
      lengths: Of the inputs, and of the cache.
      weight_bytes: Including the decoder's kernels in FP8.
      memory_bytes: The most that encoding or decoding a batch takes, weights included.
      hlo_text: The optimised decoding program.
    """

    gpu: str
    num_gpus: int
    parameters: int
    mesh: dict[str, int]
    batch_size: int
    hypotheses: int
    lengths: tuple[int, int]
    decoding: str
    dtype: str
    backend: str
    fp8_scaling: str | None
    weight_bytes: int
    memory_bytes: int
    usable_bytes: int
    estimate: Estimate
    hlo_text: str = dataclasses.field(repr=False)

    @property
    def fits(self) -> bool:
        return self.memory_bytes <= self.usable_bytes

    @property
    def estimated_range(self) -> dict[str, float]:
        """Tokens of predictions a second per GPU, at the low, likely and high rates."""
        seconds = self.estimate.seconds
        return {case: self.batch_size / self.num_gpus / getattr(seconds, case) for case in ("low", "likely", "high")}

    def to_json(self) -> dict[str, Any]:
        names = [field.name for field in dataclasses.fields(self) if field.name not in ("estimate", "hlo_text")]
        counts = self.estimate.to_json()
        return {
            "kind": "compiled, not run",
            **{name: getattr(self, name) for name in names},
            "fits": self.fits,
            "hbm_bytes_per_token": counts.pop("hbm_bytes"),
            "kernel_launches_per_token": counts.pop("kernel_launches"),
            "estimated_seconds_per_token": counts.pop("estimated_step_seconds"),
            "estimated_tokens_per_second_per_gpu": self.estimated_range["likely"],
            "estimated_tokens_per_second_per_gpu_range": self.estimated_range,
            **counts,
            "toolchain": toolchain(self.backend.startswith("te")),
        }


def plan_prediction(run: InferRun, gpu: str, num_gpus: int) -> PredictionPlan:
    """Reads no data and no weights. A checkpoint, if one is named, gives its architecture, adapters and decoding."""
    if run.mode == "score":
        raise UserError("INFER_MODE is 'score', which decodes no tokens for `plan` to count. Leave it out.")
    mesh = make_mesh(run.model.mesh, devices_for(run.model.backend, gpu, num_gpus))
    checkpoint = None if run.checkpoint == NO_CHECKPOINT else open_checkpoint(run.checkpoint)
    model = _model(run, checkpoint, mesh)
    settings = _decoding(run, checkpoint, model)
    vocabulary = (checkpoint.vocabulary if checkpoint else None) or run.model.vocabulary
    if settings.is_guided and vocabulary is None:
        raise UserError("CHOICES and PATTERN are planned for a vocabulary. Set VOCABULARY or CHECKPOINT_PATH.")
    predictor = Predictor(model, mesh, model.architecture.eos_id, 1, run.data.lengths, vocabulary=vocabulary)
    search = predictor.search(settings)

    input_length = (run.data.lengths or {}).get("inputs")
    if input_length is None or "inputs" in run.data.auto_lengths:
        logger.info("No data is read, so the inputs are planned as %d tokens long.", _USUAL_INPUT_LENGTH)
        input_length = _USUAL_INPUT_LENGTH
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh), tracing_for(compute_capability(mesh)):
        batch = _Batch(model, mesh, search, predictor.guide(settings, search.max_length))
        size = run.data.batch_size
        if run.data.auto_batch:
            free = usable_memory(gpu) - batch.weight_bytes
            size = batch_size.that_fits(model, mesh, work_of(search, input_length), free)
            logger.info("BATCH_SIZE 'auto' is planned as %d, which a long file of such inputs gets.", size)
        size = round_up(size, batch_shards(mesh) * model.backend.settings.shape_multiple)
        text, memory_bytes = batch.compile(size, input_length)

    estimate = estimate_program(_one_trip(text), gpu)
    backend = model.backend
    return PredictionPlan(
        gpu=gpu,
        num_gpus=mesh.size,
        parameters=count_parameters(model.architecture),
        mesh=axis_sizes(mesh),
        batch_size=size,
        hypotheses=search.hypotheses,
        lengths=(input_length, search.max_length),
        decoding=describe_decoding(settings).removeprefix("Decoding: "),
        dtype=model.options.dtype,
        backend=backend.name,
        fp8_scaling=backend.settings.scaling if backend.settings.enable_fp8 else None,
        weight_bytes=batch.weight_bytes,
        memory_bytes=memory_bytes,
        usable_bytes=usable_memory(gpu),
        estimate=_TokenEstimate(gpu, estimate.kinds, estimate.collective_seconds, (*estimate.caveats, _NOT_ESTIMATED)),
        hlo_text=text,
    )


def _model(run: InferRun, checkpoint: Checkpoint | None, mesh: Mesh) -> Model:
    """Without a checkpoint, delayed scaling is taken to find its scales."""
    if checkpoint is None and run.model.architecture is None:
        raise UserError("Set CHECKPOINT_PATH, or name a model file such as gin_configs/models/t5_1_1/small.gin.")
    architecture = resolve_architecture(run.model, checkpoint)
    require_decoder(architecture)
    model, _ = build_model(run.model, architecture, mesh)
    if checkpoint is None:
        return model.for_inference(has_fp8_scales=True)
    has_fp8_scales = any(name.startswith("fp8/") for name in checkpoint.tensors)
    return dataclasses.replace(model, lora=checkpoint.lora).for_inference(has_fp8_scales)


def _decoding(run: InferRun, checkpoint: Checkpoint | None, model: Model) -> DecodeSettings:
    if checkpoint is not None:
        return prediction_decoding(run.model.decoding, checkpoint, run.data)
    return settled(run.model.decoding, OwnDecoding("the model", {}, "t5x", model.architecture.vocab_size))


class _Batch:
    """The programs that a `Predictor` runs for one batch, on arrays that are only shapes."""

    def __init__(self, model: Model, mesh: Mesh, search: Search, guide: Guide | None) -> None:
        self._model = model
        self._mesh = mesh
        self._search = search
        self._guide = self._placed(guide)
        params = unflatten({name: jax.ShapeDtypeStruct(spec.shape, "float32") for name, spec in model.specs.items()})
        shapes = jax.eval_shape(functools.partial(weights_from_params, model), params, model.initial_fp8())
        arranged = flatten(self._placed(shapes.arranged))
        specs = model.specs
        for path, variable in layout.variables(model.architecture, model.options).items():
            arranged[path] = self._placed(arranged[path], *variable.axes(lambda name: specs[name].axes))
        self._weights = Weights(unflatten(arranged), self._placed(shapes.fp8))
        self._step_weights = self._weights
        self.weight_bytes = _bytes_on_a_device(self._weights)
        if fp8.quantizes_once(model):
            variables = _results_of(_compiled(fp8.decoder_variables, self._weights))
            self._step_weights = self._weights._replace(fp8=variables)
            self.weight_bytes += _bytes_on_a_device(variables)

    def compile(self, size: int, input_length: int) -> tuple[str, int]:
        """The text of the decoding program with the longest cache, and the most memory that the batch takes."""
        search = self._search
        tokens, lengths, indices = (
            self._placed(jax.ShapeDtypeStruct(shape, np.int32), "batch")
            for shape in ((size, input_length), (size, 1), (size,))
        )
        encode = functools.partial(programs.encode, fp8.for_whole_sequences(self._model))
        encoder = _compiled(encode, self._weights, tokens, lengths)
        memory = _results_of(encoder)
        seed, stragglers = self._placed((np.uint32(0), np.int32(0)))
        begin = functools.partial(programs.begin, fp8.for_decoding(self._model), search, search.max_length)
        decoder = _compiled(begin, self._step_weights, memory, seed, indices, stragglers, self._guide)

        # A cache that has grown is held beside the one that it grew from.
        *_, grown_from, longest = 0, *cache_lengths(search.max_length)
        earlier_cache = _bytes_on_a_device(_results_of(decoder)[0].cache) * grown_from // longest
        decoding = _bytes_on_a_device(memory) + earlier_cache + _bytes_made_by(decoder)
        return decoder.as_text() or "", self.weight_bytes + max(_bytes_made_by(encoder), decoding)

    def _placed(self, tree: Any, *axes: Any) -> Any:
        where = sharding(self._mesh, *axes)
        return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=where), tree)


def _compiled(function: Any, *arguments: Any) -> jax.stages.Compiled:
    return jax.jit(function).trace(*arguments).lower().compile(plan_options())


def _results_of(program: jax.stages.Compiled) -> Any:
    def placed(x: Any, where: jax.sharding.Sharding) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=where)

    return jax.tree.map(placed, program.out_info, program.output_shardings)


def _bytes_on_a_device(tree: Any) -> int:
    return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in jax.tree.leaves(tree))


def _bytes_made_by(program: jax.stages.Compiled) -> int:
    memory: Any = program.memory_analysis()
    return memory.temp_size_in_bytes + memory.output_size_in_bytes


def _one_trip(text: str) -> hlo.Program:
    """The condition and the body of the decoding loop, which is the program's longest."""
    whole = hlo.instructions(text)
    loop = max((instruction for instruction in whole if instruction.opcode == "while"), key=lambda one: len(one.body))

    def as_program(attribute: str) -> hlo.Program:
        header = "\n%" + loop.find(rf"{attribute}=%([^\s,]+)") + " ("
        return hlo.instructions(text.replace("\nENTRY ", "\n").replace(header, "\nENTRY " + header[1:]))

    condition = as_program("condition")
    body = as_program("body")
    return hlo.Program([*condition.entry, *body.entry], whole.devices, [*condition, *body])
