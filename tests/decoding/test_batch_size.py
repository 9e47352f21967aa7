"""The automatic batch size. A CPU reports no memory limit, so the tests that need one give it a figure."""

import itertools

import jax
import pytest
from hypothesis import given
from hypothesis import strategies as st

from t5x_te.decoding import batch_size
from t5x_te.decoding.batch_size import Work, bytes_per_input, that_fits
from t5x_te.decoding.settings import DecodeSettings
from tests.support.prediction import best_tokens, make_predictor, uncached_greedy
from tests.support.tiny import make_model, mesh_of, random_examples

LENGTH = 4
GREEDY = DecodeSettings(max_length=LENGTH, fast_path=False)
INPUTS = [inputs for inputs, _ in random_examples(520)]


@pytest.fixture
def roomy(monkeypatch):
    monkeypatch.setattr(batch_size, "_own_free_memory", lambda mesh: 10**10)


def batches_and_predictions(pair, inputs, settings=GREEDY):
    predictor, weights = pair
    done = [0]
    found = predictor.predict(weights, inputs, settings, on_batch=done.append)
    return [after - before for before, after in itertools.pairwise(done)], best_tokens(found)


@given(st.integers(0, 10**11), st.integers(1, 5000), st.integers(1, 8), st.sampled_from([1, 2, 4]))
def test_a_size_above_the_usual_fits_and_divides_among_the_devices(free, length, beams, shards):
    model, mesh, work = make_model(), mesh_of(shards), Work(length, 128, beams, beams)
    size = that_fits(model, mesh, work, free)
    assert 32 <= size <= 256 * shards
    assert size == 32 or (size % shards == 0 and size // shards * bytes_per_input(model, mesh, work) < free)


def test_a_cpu_keeps_the_usual_size():
    assert batches_and_predictions(make_predictor(batch_size="auto"), INPUTS)[0] == [32] * 16 + [8]


def test_only_many_inputs_get_a_larger_batch_and_the_last_few_reuse_it(roomy, caplog):
    caplog.set_level("INFO", "t5x_te")
    pair = make_predictor(batch_size="auto")
    assert batches_and_predictions(pair, INPUTS[:70])[0] == [32, 32, 6]
    assert batches_and_predictions(pair, INPUTS) == ([128] * 4 + [8], uncached_greedy(INPUTS, LENGTH))
    assert batches_and_predictions(pair, INPUTS[:300])[0] == [128, 128, 44]
    assert pair[0]._begin._cache_size() == 2
    assert caplog.text.count("batches of up to 128") == 1


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["plain", "xla_fp8"])
def test_samples_do_not_depend_on_the_free_memory(roomy, monkeypatch, backend):
    settings = DecodeSettings(max_length=LENGTH, temperature=1.0, fast_path=False)
    pair = make_predictor(backend, batch_size="auto")
    large, expected = batches_and_predictions(pair, INPUTS, settings)
    monkeypatch.setattr(batch_size, "_own_free_memory", lambda mesh: 10**6)
    small, found = batches_and_predictions(pair, INPUTS, settings)
    assert (large[0], small[0]) == (128, 32)
    changed = sum(ours != theirs for ours, theirs in zip(found, expected, strict=True))
    assert changed <= (0 if backend == "plain" else 5)  # float32's last bit can tip a rounding to FP8


@pytest.mark.parametrize(
    ("size", "error"), [("auto", jax.errors.JaxRuntimeError), ("auto", ValueError), (128, jax.errors.JaxRuntimeError)]
)
def test_a_batch_that_runs_out_of_memory_is_halved_unless_it_was_set(roomy, size, error):
    pair = make_predictor(batch_size=size)
    encode = pair[0]._encode

    def encode_at_most_40(weights, tokens, lengths):
        if len(tokens) > 40:
            raise error("RESOURCE_EXHAUSTED: Out of memory")
        return encode(weights, tokens, lengths)

    pair[0]._encode = encode_at_most_40
    if size == "auto":
        assert batches_and_predictions(pair, INPUTS) == ([32] * 16 + [8], uncached_greedy(INPUTS, LENGTH))
    else:
        with pytest.raises(error):
            batches_and_predictions(pair, INPUTS)
