"""Each loss against plain PyTorch, and against itself however it is computed."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from t5x_te.checkpoints.hf.names import config_from_architecture, hf_names
from t5x_te.data.fields import WEIGHT, Compound
from t5x_te.data.packing import build_batch
from t5x_te.errors import UserError
from t5x_te.model.parameters import flatten, weight_table
from t5x_te.parallel.mesh import put_batch
from t5x_te.training.gradients import Objective
from t5x_te.training.losses import CrossEntropy, Distillation, Dpo, Fields, Loss, Ranking, Sums, projection
from t5x_te.training.reference import reference_weights
from tests.support.backends import assert_trees_close, backends, relative_error, tiny_params
from tests.support.lora import ALL, expected_gradients, lively_factors, merged, split_weights
from tests.support.tiny import TINY, make_model, mesh_of

STUDENT = dataclasses.replace(TINY, num_encoder_layers=1, num_decoder_layers=1)
# Of another shape throughout, and with fewer spare rows.
TEACHER = dataclasses.replace(TINY, vocab_size=60, emb_dim=48, num_heads=2, num_decoder_layers=1)
TRUE, FALSE = 11, 12


@dataclasses.dataclass(frozen=True)
class Rewarded(Loss):
    """A user's own, which reads a scalar, log-likelihoods and logits."""

    fields = Fields(scalars=("reward",))

    def sums(self, batch, model, reference):
        penalty = batch.sum_by_example(jnp.square(model.logits()).mean(-1))
        return Sums(batch.total(penalty - batch.scalar("reward") * model.log_likelihoods()), {})


LOSSES = {
    "cross_entropy": CrossEntropy(normalizing_factor="NUM_REAL_TARGET_TOKENS"),
    "distillation": Distillation(0.7, 2.0),
    "dpo": Dpo(0.3),
    "ranking": Ranking(),
    "own": Rewarded(),
}


@functools.cache
def examples_for(name):
    """Each is (inputs, targets, scalars), whose last scalar is its weight."""
    rng = np.random.default_rng(0)

    def texts(count, longest):
        return [np.append(rng.integers(2, 60, rng.integers(1, longest)), 1) for _ in range(count)]

    examples = []
    for weight in (1.0, 2.5, 0.0, 0.5, 1.0, 3.0, 1.5):
        scalars = [rng.normal(), weight] if name == "own" else [weight]
        if name == "ranking":
            documents = texts(rng.integers(2, 4), 5)
            examples.append((documents, [[TRUE]] + [[FALSE]] * (len(documents) - 1), scalars))
        else:
            examples.append((texts(1, 15), texts(2, 4) if name == "dpo" else texts(1, 7), scalars))
    return examples


def batch_for(name, packed):
    """Packed, its two microbatches have five examples and two."""
    examples = [
        Compound.of(inputs, targets, [0] + [1] * (len(targets) - 1), scalars)
        for inputs, targets, scalars in examples_for(name)
    ]
    rows = [examples[:3], examples[3:4], examples[4:6], examples[6:]] if packed else [[x] for x in examples]
    fields = LOSSES[name].fields
    fields = dataclasses.replace(fields, scalars=(*fields.scalars, WEIGHT))
    return build_batch(rows, {"inputs": 48, "targets": 32}, packed, 4 if packed else 8, fields=fields)


def other_params(name):
    """Those of the teacher or the reference."""
    if name == "distillation":
        return tiny_params(TEACHER)
    return merged(tiny_params(STUDENT), lora_model().lora, lively_factors(lora_model().lora, STUDENT))


def lora_model():
    return ALL.applied_to(make_model(architecture=STUDENT))


def gradients(name, backend="plain", packed=True, layout=(1, 1, 1), microbatches=2, lora=False, fp8=None, params=None):
    """Under LoRA, DPO's reference is the base."""
    loss = LOSSES[name]
    mesh = mesh_of(*layout)
    model = make_model(backend, STUDENT, mesh, scan_layers=True)
    model = ALL.applied_to(model) if lora else model
    params, frozen = split_weights(model, mesh, params)
    reference, held = None, {"frozen": {}, "factors": {}}
    if loss.compares_with:
        architecture = TEACHER if name == "distillation" else STUDENT
        reference = make_model(backend, architecture, mesh, {"enable_fp8": False}, scan_layers=True)
        if not (lora and name == "dpo"):
            reference = dataclasses.replace(reference, frozen=frozenset(weight_table(architecture)))
            held["frozen"] = split_weights(reference, mesh, other_params(name))[1]
    objective = Objective(model, loss, microbatches, reference)
    batch = put_batch(mesh, batch_for(name, packed))
    with jax.set_mesh(mesh), pytest.MonkeyPatch.context() as patch:
        patch.setattr(projection, "CHUNK_TOKENS", 24)
        fp8 = model.initial_fp8() if fp8 is None else jax.device_get(fp8)
        weights = reference_weights(reference, held, frozen)
        return jax.jit(objective.gradients)(params, fp8, batch, None, frozen, weights)


def peer_of(architecture, params):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    config = transformers.T5Config(**config_from_architecture(architecture), dropout_rate=0.0)
    peer = transformers.T5ForConditionalGeneration(config).eval()
    peer.lm_head.weight = torch.nn.Parameter(peer.lm_head.weight.detach().clone())
    for ours, theirs in hf_names(architecture).items():
        value = flatten(params)[ours]
        peer.get_parameter(theirs.name).data.copy_(torch.tensor(value.T if theirs.transposed else value))
    return peer


def by_pytorch(name, params, reference_params):
    """The summed loss and the gradients of the mean, one example at a time and on whole logits."""
    torch = pytest.importorskip("torch")
    functional = torch.nn.functional
    peer = peer_of(STUDENT, params)
    other = peer_of(TEACHER if name == "distillation" else STUDENT, reference_params).requires_grad_(False)

    def logits(model, inputs, targets):
        return model(torch.tensor(inputs)[None], labels=torch.tensor(targets)[None]).logits[0]

    def likelihood(model, inputs, targets):
        return -functional.cross_entropy(logits(model, inputs, targets), torch.tensor(targets), reduction="sum")

    def loss_of(inputs, targets, scalars):
        x, y = inputs[0], targets[0]
        if name == "ranking":
            first = torch.stack([logits(peer, document, [TRUE])[0] for document in inputs])
            return functional.cross_entropy(first[:, TRUE] - first[:, FALSE], torch.tensor(0))
        if name == "dpo":
            chosen, rejected = (likelihood(peer, x, y) - likelihood(other, x, y) for y in targets)
            return -functional.logsigmoid(0.3 * (chosen - rejected))
        if name == "distillation":
            student = (logits(peer, x, y) / 2).log_softmax(-1)[:, : TEACHER.vocab_size]
            kl = functional.kl_div(student, (logits(other, x, y) / 2).softmax(-1), reduction="sum")
            return 0.3 * -likelihood(peer, x, y) + 0.7 * 2**2 * kl
        if name == "own":
            return logits(peer, x, y).square().mean(-1).sum() - scalars[0] * likelihood(peer, x, y)
        return -likelihood(peer, x, y)

    examples = examples_for(name)
    total = sum(scalars[-1] * loss_of(inputs, targets, scalars) for inputs, targets, scalars in examples)
    tokens = sum(scalars[-1] * len(targets[0]) for _, targets, scalars in examples)
    divisor = {"cross_entropy": tokens, "distillation": 1}.get(name, sum(scalars[-1] for *_, scalars in examples))
    (total / divisor).backward()
    grads = {}
    for ours, theirs in hf_names(STUDENT).items():
        grad = peer.get_parameter(theirs.name).grad.numpy()
        grads[ours] = grad.T if theirs.transposed else grad
    return total.item(), grads


def assert_gradients_close(actual, expected, tolerance):
    """A decoder segment of one token attends only to itself, so some of ranking's gradients are zero."""
    actual, expected = flatten(actual), flatten(expected)
    zero = {name for name, grad in expected.items() if np.abs(grad).max() < 1e-6}
    assert all("decoder" in name and np.abs(actual[name]).max() < 1e-5 for name in zero)
    assert_trees_close(*({k: v for k, v in tree.items() if k not in zero} for tree in (actual, expected)), tolerance)


@pytest.mark.slow
@pytest.mark.parametrize("name", LOSSES)
def test_the_loss_and_every_gradient_equal_pytorchs_packed_or_not(name):
    loss, grads = by_pytorch(name, tiny_params(STUDENT), other_params(name))
    for ours in (gradients(name), gradients(name, packed=False, microbatches=1)):
        assert ours.sums.loss == pytest.approx(loss, rel=1e-4)
        assert_gradients_close(ours.grads, grads, 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "layout"), [("distillation", (1, 2, 2)), ("dpo", (2, 1, 2)), ("ranking", (2, 1, 2))])
def test_with_lora_on_a_mesh_they_still_equal_pytorchs(name, layout):
    adapted = other_params("dpo")
    loss, grads = by_pytorch(name, adapted, tiny_params(TEACHER if name == "distillation" else STUDENT))
    ours = gradients(name, layout=layout, lora=True)
    assert ours.sums.loss == pytest.approx(loss, rel=1e-4)
    assert_gradients_close(ours.grads, expected_gradients(lora_model(), grads), 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("backend", backends("xla_fp8", "te", "te_fp8"))
@pytest.mark.parametrize("name", ["distillation", "dpo", "ranking"])
def test_every_backend_agrees_with_the_plain_one(name, backend):
    """FP8's scales start at 1, so this is its first step, at about its worst."""
    ours, plain = gradients(name, backend), gradients(name)
    as_vector = lambda result: np.concatenate([np.ravel(x) for x in jax.tree.leaves(result.grads)])  # noqa: E731
    loss_tolerance, tolerance = (0.05, 0.4) if backend.endswith("fp8") else (1e-5, 1e-4)
    assert relative_error(ours.sums.loss, plain.sums.loss) < loss_tolerance
    assert relative_error(as_vector(ours), as_vector(plain)) < tolerance
    for path, history in flatten(ours.fp8).items():
        if path.endswith("mlp/kernel_1_amax_history"):  # The kernel was measured once, and the reference's never.
            kernel = tiny_params(STUDENT)[path.partition("/")[0]]["layers_0"]["mlp"]["wo"]["kernel"]
            assert history.max() == pytest.approx(np.abs(kernel).max())


@pytest.mark.parametrize(
    ("result", "message"),
    [(lambda batch: Sums(batch.weights, {}), "single numbers"), (lambda _: Sums(0.0, {"a": 1}), r"metrics \['a'\]")],
)
def test_a_users_loss_that_returns_something_else_is_told_so(result, message):
    class Wrong(Loss):
        def sums(self, batch, model, reference):
            return result(batch)

    objective = Objective(make_model(architecture=STUDENT), Wrong())
    with pytest.raises(UserError, match=message):
        jax.eval_shape(objective.gradients, tiny_params(STUDENT), {}, batch_for("cross_entropy", True), None)
