import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from t5x_te.errors import UserError
from t5x_te.training.losses import CrossEntropy, Distillation, LossBatch, Outputs, projection
from t5x_te.training.losses.projection import projected_log_likelihoods, projected_sums
from tests.support.tiny import features_of


def textbook_loss(hidden, kernel, targets, weights, z_loss, smoothing):
    """The KL divergence from the smoothed labels, through optax, on the whole logits."""
    logits = hidden @ kernel
    labels = jnp.where(jax.nn.one_hot(targets, logits.shape[-1]), 1 - smoothing, smoothing / (logits.shape[-1] - 1))
    divergence = optax.losses.kl_divergence(jax.nn.log_softmax(logits), labels)
    return (weights * (divergence + z_loss * jax.nn.logsumexp(logits, -1) ** 2)).sum()


@settings(max_examples=6)
@given(st.sampled_from([4, 7, 64]), st.sampled_from([0.0, 1e-2]), st.sampled_from([0.0, 0.1]), st.integers(0, 99))
def test_loss_and_gradients_match_optax_for_any_chunk_size(chunk, z_loss, smoothing, seed):
    rng = np.random.default_rng(seed)
    hidden, kernel = rng.normal(size=(3, 5, 8)).astype("f4"), rng.normal(size=(8, 11)).astype("f4")
    targets, weights = rng.integers(0, 11, (3, 5)), rng.integers(0, 3, (3, 5)).astype("f4")

    def ours(hidden, kernel):
        sums = projected_sums(CrossEntropy(z_loss, smoothing).of_chunk, hidden, kernel, [targets, weights])
        return 2 * sums.loss, sums.metrics["accuracy"]

    def theirs(hidden, kernel):
        return 2 * textbook_loss(hidden, kernel, targets, weights, z_loss, smoothing)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(projection, "CHUNK_TOKENS", chunk)
        (value, correct), grads = jax.jit(jax.value_and_grad(ours, (0, 1), has_aux=True))(hidden, kernel)
        without_gradients = jax.jit(ours)(hidden, kernel)[0]
    expected, expected_grads = jax.jit(jax.value_and_grad(theirs, (0, 1)))(hidden, kernel)
    np.testing.assert_allclose([value, without_gradients], expected, rtol=1e-5)
    for grad, expected_grad in zip(grads, expected_grads, strict=True):
        np.testing.assert_allclose(grad, expected_grad, rtol=1e-4, atol=1e-5)
    assert correct == (weights * ((hidden @ kernel).argmax(-1) == targets)).sum()


def cross_entropy(hidden, kernel, targets):
    return projected_sums(CrossEntropy().of_chunk, hidden, kernel, [targets, targets * 1.0]).loss


def distillation(hidden, kernel, targets):
    batch = LossBatch({"decoder_target_tokens": targets}, Distillation.fields, True, targets * 1.0)
    teacher = Outputs(batch, *jax.lax.stop_gradient((2 * hidden, kernel)))
    return Distillation().sums(batch, Outputs(batch, hidden, kernel), teacher).loss


def log_likelihoods(hidden, kernel, targets):
    return jnp.sin(projected_log_likelihoods(hidden, kernel, targets)).sum()


@pytest.mark.parametrize("loss", [cross_entropy, distillation, log_likelihoods])
def test_the_logits_of_a_batch_are_never_held_at_once(loss):
    tokens, vocabulary = 16 * projection.CHUNK_TOKENS, 1024
    gradient = jax.grad(loss, (0, 1))
    shapes = ((16, tokens // 16, 8), "f4"), ((8, vocabulary), "f4"), ((16, tokens // 16), "i4")
    compiled = jax.jit(gradient).lower(*(jax.ShapeDtypeStruct(*shape) for shape in shapes)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 4 * tokens * vocabulary / 2


@pytest.mark.parametrize(
    ("factor", "divisor", "first_row"),
    [
        (None, 1, [1, 1, 1, 1, 1, 1, 0, 0]),
        (250.0, 250, [1, 1, 1, 1, 1, 1, 0, 0]),
        ("NUM_REAL_TARGET_TOKENS", 9, [1, 1, 1, 1, 1, 1, 0, 0]),
        ("num_total_target_tokens", 16, [1, 1, 1, 1, 1, 1, 0, 0]),
        ("AVERAGE_PER_SEQUENCE", 3, [0.5, 0.5, 0.25, 0.25, 0.25, 0.25, 0, 0]),
    ],
)
def test_normalisation(factor, divisor, first_row):
    rows = [[([5, 1], [5, 1]), ([5, 1], [5, 6, 7, 1])], [([5, 1], [5, 6, 1])]]
    loss = CrossEntropy(normalizing_factor=factor)
    weights = loss.weights(features_of(rows, 8, 8))
    assert loss.divisor(weights) == pytest.approx(divisor)
    assert weights[0].tolist() == first_row


def test_a_misspelt_normalisation_is_refused():
    with pytest.raises(UserError, match="Did you mean 'NUM_REAL_TARGET_TOKENS'"):
        CrossEntropy(normalizing_factor="NUM_REAL_TOKENS")
