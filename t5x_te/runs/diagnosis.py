"""Checks every backend against the reference (plain, float32, unfused), and on all devices against one."""

import dataclasses
import functools
import hashlib
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import numpy as np
import optax
from jax.sharding import Mesh

from t5x_te.backends.checks import runner
from t5x_te.backends.checks.measure import relative_error
from t5x_te.backends.checks.verdicts import Verdict
from t5x_te.backends.checks.verify import checks_of, library_attention_error
from t5x_te.backends.devices import gpu_generation, gpu_name, on_gpu
from t5x_te.backends.fused import FusedAttention
from t5x_te.backends.selection import select_backend
from t5x_te.backends.settings import BackendSettings
from t5x_te.backends.te_loading import load_te, te_installed
from t5x_te.backends.te_quirks import mlp_error
from t5x_te.backends.workload import Matmuls, Workload
from t5x_te.errors import UserError, first_line
from t5x_te.model.architecture import Architecture
from t5x_te.model.model import Model
from t5x_te.model.options import ModelOptions
from t5x_te.model.parameters import Tree, flatten, parameter_specs, unflatten
from t5x_te.parallel.mesh import MeshSettings, axis_sizes, make_mesh, optimizer_shards, sharding, with_optimizer_shards
from t5x_te.parallel.processes import gather_json, process_count
from t5x_te.parallel.xla_flags import unsupported_jax_reason
from t5x_te.training.gradients import Gradients, Objective
from t5x_te.training.losses import CrossEntropy
from t5x_te.training.optimizers import OptaxChain
from t5x_te.training.step import Trainer

# 256 is the least width at which all our kernels run.
_ARCHITECTURE = Architecture(64, 256, 2, 64, 128, num_encoder_layers=1, num_decoder_layers=1)
_LENGTHS = 64, 32
# Of the worst tensor's relative L2 error, at about twice what rounding gives. A wrong kernel gives about 1.
_TOLERANCES = {"float32": 1e-4, "bfloat16": 0.05, "fp8": 0.4}
_ROWS_PER_DEVICE = 4
# Its state is the last gradient. The weights stay, so that a difference in rounding does not grow from step to step.
_KEEP_GRADIENT = OptaxChain(optax.chain(optax.trace(0.0), optax.scale(0.0)))


@dataclasses.dataclass(frozen=True)
class Finding:
    name: str
    status: str  # "ok", "skipped" or "FAILED"
    detail: str


def kernel_findings(mesh: Mesh) -> list[Finding]:
    """One for each check that a run makes of our kernels, on every GPU of the job. `mesh` has one device."""
    reason = unsupported_jax_reason()
    if not gpu_generation(mesh).runs_our_kernels:
        reason = f"they are for Hopper (H100, H200), not this {gpu_name(mesh)}"
    if reason:
        return [Finding("our kernels", "skipped", reason)]
    workload = _workload("bfloat16", lengths=(512, 128), dropout_rate=0.1)
    backend = select_backend(BackendSettings(use_te=False, enable_fp8=True), mesh, workload)
    verdicts = runner.verdicts_of_all_gpus(checks_of(backend, mesh, workload), jax.local_devices(), again=True)
    return [_kernel_finding(check.title, by_gpu) for check, by_gpu in verdicts.items()]


def _kernel_finding(name: str, verdicts: dict[str, Verdict]) -> Finding:
    for gpu, verdict in verdicts.items():
        if verdict.error:
            return Finding(name, "FAILED", f"on {gpu}: {verdict.error}")
    return Finding(name, "ok", f"right in both passes, on {len(verdicts)} GPU(s)")


def findings(mesh: Mesh, with_our_kernels: bool = False) -> Iterator[Finding]:
    """One for each backend and FP8 recipe, and for cuDNN's attention. `mesh` has one device."""
    plain = BackendSettings(use_te=False, amax_history_len=4, fused_kernels="auto" if with_our_kernels else False)
    reference = _gradients(_model(dataclasses.replace(plain, attention="unfused"), mesh, "float32"), mesh)
    yield from _family(plain, mesh, reference)
    if unusable := _te_unusable():
        yield unusable
    else:
        yield from _family(dataclasses.replace(plain, use_te=True, emulate=True), mesh, reference)


def sharded_findings(one_device: Mesh, with_our_kernels: bool = False) -> Iterator[Finding]:
    """One for each backend and way to split a step over the job's devices. Every process of the job calls it."""
    count = jax.device_count()
    if count == 1:
        yield Finding("sharded step", "skipped", "there is only one device")
        return
    layouts = [MeshSettings()] + [MeshSettings(fsdp=2, model=1 if count % 4 else 2)] * (count % 2 == 0)
    unusable = _te_unusable()
    fused_kernels = "auto" if with_our_kernels else False
    for name in ("plain", "xla_fp8", "te", "te_fp8")[: 2 if unusable else 4]:
        settings = BackendSettings(name.startswith("te"), name.endswith("fp8"), amax_history_len=4, emulate=True)
        settings = dataclasses.replace(settings, fused_kernels=fused_kernels)
        reference = functools.cache(functools.partial(_two_steps, settings, one_device))
        for layout, whole in zip(layouts, map(make_mesh, layouts), strict=True):
            mesh = with_optimizer_shards(whole, optimizer_shards(layout, whole, _ARCHITECTURE.emb_dim))
            title = f"{name}, " + " x ".join(f"{axis} {size}" for axis, size in axis_sizes(mesh).items() if size > 1)
            check = functools.partial(_check_sharded, settings, mesh, reference)
            yield _guarded(title, check, collective=process_count() > 1)
    if unusable:
        yield unusable


def _te_unusable() -> Finding | None:
    """Why not, if any process cannot use Transformer Engine: they must all go through the same checks."""
    problem = None
    if not te_installed():
        problem = "skipped", "Transformer Engine is not installed"
    else:
        try:
            load_te()
        except UserError as error:
            problem = "FAILED", _without_switch(error)
    problems = gather_json(problem)
    if not any(problems):
        return None
    status, detail = next(filter(None, problems))
    return Finding("te", status, detail) if all(problems) else Finding("te", "FAILED", f"on some nodes, {detail}")


def _family(base: BackendSettings, mesh: Mesh, reference: Gradients) -> Iterator[Finding]:
    name, fp8_name, kernel = ("te", "te_fp8", "TE's") if base.use_te else ("plain", "xla_fp8", "cuDNN's")
    for packed in (False, True):
        title = f"{kernel} fused attention, {'packed' if packed else 'padded'}"
        yield _guarded(title, functools.partial(_check_attention, base, mesh, packed))
    yield _guarded(name, functools.partial(_check_model, base, mesh, reference))
    for scaling in ("delayed", "current", "mxfp8")[: 3 if base.use_te else 2]:
        settings = dataclasses.replace(base, enable_fp8=True, scaling=scaling)
        yield _guarded(f"{fp8_name}, {scaling} scaling", functools.partial(_check_model, settings, mesh, reference))


def _guarded(name: str, check: Callable[[], tuple[bool, str]], collective: bool = False) -> Finding:
    try:
        passed, detail = check()
    except UserError as refusal:  # the device cannot do it, and a run would say so
        return Finding(name, "skipped", _without_switch(refusal).partition(". ")[0])
    except Exception as error:
        if collective:  # The other processes may be waiting for this one, so the job cannot go on.
            raise UserError(f"The check of {name} failed: {type(error).__name__}: {first_line(error)}") from error
        return Finding(name, "FAILED", f"{type(error).__name__}: {first_line(error)[:300]}")
    return Finding(name, "ok" if passed else "FAILED", detail)


def _without_switch(error: UserError) -> str:
    return str(error).removeprefix("ENABLE_TE=1, but ").removeprefix("ENABLE_FP8 is on, but ")


def _check_attention(settings: BackendSettings, mesh: Mesh, packed: bool) -> tuple[bool, str]:
    if not on_gpu(mesh):
        raise UserError("needs a GPU")
    workload = Workload(4, 64, "bfloat16", (512, 128), packed, training=True)
    backend = select_backend(dataclasses.replace(settings, fused_kernels=False), mesh, workload)
    if not isinstance(backend.attention, FusedAttention):
        raise UserError("this GPU has no kernel for it")
    with jax.set_mesh(mesh):
        error = library_attention_error(backend, workload)
    return not error, error or "right in both passes"


def _check_model(settings: BackendSettings, mesh: Mesh, reference: Gradients) -> tuple[bool, str]:
    model = _model(settings, mesh, "auto")
    with jax.set_mesh(mesh):
        if settings.use_te and (error := mlp_error(model.backend)):
            return False, error
    result = _gradients(model, mesh)
    wanted = flatten(reference.grads)
    worst = max(relative_error(grad, wanted[name]) for name, grad in flatten(result.grads).items())
    loss = relative_error(result.sums.loss, reference.sums.loss)
    limit = _TOLERANCES["fp8" if settings.enable_fp8 else model.options.dtype]
    detail = f"{model.options.dtype}{', emulated' * model.backend.emulated}: "
    if any(np.any(scale == 1) for name, scale in flatten(result.fp8).items() if name.endswith("_scale")):
        return False, f"{detail}some FP8 scales did not move"
    passed = worst <= limit and loss <= limit / 10
    return passed, f"{detail}error in the loss {loss:.1e}, in the worst gradient {worst:.1e}; limit {limit:g}"


class _Steps(NamedTuple):
    """The last step's loss and gradients, and a digest of the FP8 state on each of this process's devices."""

    loss: float
    grads: dict[str, np.ndarray]
    fp8_digests: set[str]


def _check_sharded(settings: BackendSettings, mesh: Mesh, reference: Callable[[], _Steps]) -> tuple[bool, str]:
    model = _model(settings, mesh, "auto")
    result, wanted = _two_steps(settings, mesh), reference()
    detail = f"{model.options.dtype}{', emulated' * model.backend.emulated}: "
    if len(set().union(*gather_json(sorted(result.fp8_digests)))) > 1:
        return False, f"{detail}the devices hold different FP8 scales"
    worst = max(relative_error(grad, wanted.grads[name]) for name, grad in result.grads.items())
    loss = relative_error(np.asarray(result.loss), np.asarray(wanted.loss))
    limit = _TOLERANCES["fp8" if settings.enable_fp8 else model.options.dtype]
    passed = worst <= limit and loss <= limit / 10
    return passed, f"{detail}error in the loss {loss:.1e}, in the worst gradient {worst:.1e}; limit {limit:g}"


def _two_steps(settings: BackendSettings, mesh: Mesh) -> _Steps:
    """Of the program that training runs, on the same batch whatever the mesh. The second uses the first's scales."""
    objective = Objective(_model(settings, mesh, "auto"), CrossEntropy(z_loss=1e-4))
    trainer = Trainer(objective, _KEEP_GRADIENT, mesh)
    by_rows, whole = sharding(mesh, "batch"), sharding(mesh)
    rows = _batch(_ROWS_PER_DEVICE * jax.device_count())
    batch = {name: jax.make_array_from_callback(x.shape, by_rows, x.__getitem__) for name, x in rows.items()}
    params = _parameters()
    slots = jax.device_get(_KEEP_GRADIENT.chain.init(params))
    step, state = trainer.compile(batch), trainer.new_state(params, slots=slots)
    for _ in range(2):
        state, totals = step(state, batch, np.float32(1))
    grads = jax.jit(lambda tree: tree, out_shardings=whole)(optax.tree.get(state.optimizer, "trace"))
    copies = zip(*(leaf.addressable_shards for leaf in jax.tree.leaves(state.fp8)), strict=True)
    digests = {hashlib.sha256(b"".join(np.asarray(x.data).tobytes() for x in copy)).hexdigest() for copy in copies}
    return _Steps(float(totals["loss"]), flatten(jax.device_get(grads)), digests)


def _model(settings: BackendSettings, mesh: Mesh, dtype: str) -> Model:
    options = ModelOptions(dtype=dtype).resolved(on_gpu(mesh))
    return Model(_ARCHITECTURE, options, select_backend(settings, mesh, _workload(options.dtype)))


def _workload(dtype: str, lengths: tuple[int, int] = _LENGTHS, dropout_rate: float = 0.0) -> Workload:
    arch = _ARCHITECTURE
    widths = arch.emb_dim, arch.joined_kv, arch.mlp_dim
    matmuls = Matmuls(_ROWS_PER_DEVICE, lengths, *widths, arch.mlp_activations, dropout_rate)
    return Workload(arch.num_heads, arch.head_dim, dtype, lengths, packed=True, training=True, matmuls=matmuls)


def _gradients(model: Model, mesh: Mesh) -> Gradients:
    """Delayed scaling takes a first pass to find its scales."""
    gradients = jax.jit(Objective(model, CrossEntropy(z_loss=1e-4)).gradients)
    with jax.set_mesh(mesh):
        result = jax.device_get(gradients(_parameters(), model.initial_fp8(), _batch(), None))
        return jax.device_get(gradients(_parameters(), result.fp8, _batch(), None)) if result.fp8 else result


def _parameters() -> Tree:
    """Drawn on the host, which spares a dozen compilations."""
    rng = np.random.default_rng(0)

    def draw(name: str, shape: tuple[int, ...]) -> np.ndarray:
        fan_in = shape[0] * (_ARCHITECTURE.head_dim if "query" in name else 1) if name.endswith("kernel") else 1
        values = 1 + rng.normal(0, 0.1, shape) if name.endswith("scale") else rng.normal(0, fan_in**-0.5, shape)
        return values.astype(np.float32)

    return unflatten({name: draw(name, spec.shape) for name, spec in parameter_specs(_ARCHITECTURE).items()})


def _batch(rows: int = _ROWS_PER_DEVICE) -> dict[str, np.ndarray]:
    """Rows of three packed examples each, and some padding."""
    rng = np.random.default_rng(1)
    inputs, targets = (np.tile(np.repeat([1, 2, 3, 0], n // 4), (rows, 1)).astype(np.int32) for n in _LENGTHS)

    def tokens(segments: np.ndarray) -> np.ndarray:
        return np.where(segments > 0, rng.integers(2, _ARCHITECTURE.vocab_size, segments.shape, np.int32), 0)

    return {
        "encoder_input_tokens": tokens(inputs),
        "encoder_segment_ids": inputs,
        "decoder_input_tokens": tokens(targets),
        "decoder_target_tokens": tokens(targets),
        "decoder_segment_ids": targets,
        "decoder_loss_weights": np.sign(targets),
    }
