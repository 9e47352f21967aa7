import dataclasses
import functools
import itertools

import jax
import numpy as np
import pytest

from t5x_te.decoding import cache, programs
from t5x_te.decoding import predictor as predictor_module
from t5x_te.decoding.features import unpadded
from t5x_te.decoding.predictor import Predictor
from t5x_te.decoding.sampling import Sampler
from t5x_te.decoding.settings import DecodeSettings
from t5x_te.errors import UserError
from t5x_te.model.parameters import flatten, unflatten
from tests.support.prediction import EOS, best_tokens, make_predictor, uncached_greedy, uncached_scores
from tests.support.tiny import TINY, make_model, mesh_of, random_examples

LENGTH = 12
GREEDY = DecodeSettings(max_length=LENGTH)
BEAMS = DecodeSettings(max_length=LENGTH, num_beams=3, return_all=True)
SAMPLES = DecodeSettings(max_length=LENGTH, temperature=0.8, top_k=20, top_p=0.9, num_beams=2, return_all=True)
PAIRS = random_examples(11, longest=(32, 7))
INPUTS = [inputs for inputs, _ in PAIRS]

slow, toolchain = pytest.mark.slow, pytest.mark.gpu_toolchain


@pytest.fixture(scope="module")
def plain():
    pair = make_predictor()
    predict(pair, INPUTS, GREEDY)  # so that every test finds the same shape compiled
    return pair


@pytest.fixture(scope="module")
def reference():
    return uncached_greedy(INPUTS, LENGTH)


def predict(pair, inputs, settings, **arguments):
    predictor, weights = pair
    return predictor.predict(weights, inputs, settings, **arguments)


def score(pair, pairs, **arguments):
    predictor, weights = pair
    return predictor.score(weights, *zip(*pairs, strict=True), **arguments)


def assert_same(found, expected):
    for ours, theirs in zip(found, expected, strict=True):
        assert [h.tokens.tolist() for h in ours] == [h.tokens.tolist() for h in theirs]
        np.testing.assert_allclose([h.score for h in ours], [h.score for h in theirs], rtol=1e-4)


def test_cached_decoding_equals_uncached(plain, reference):
    found = predict(plain, INPUTS, GREEDY)
    assert best_tokens(found) == reference
    assert len({len(tokens) for tokens in reference}) > 2, "the rows should end at different steps"
    expected = uncached_scores(list(zip(INPUTS, reference, strict=True)), LENGTH)
    np.testing.assert_allclose([best.score for (best,) in found], expected, rtol=1e-4)


@pytest.mark.parametrize("settings", [GREEDY, pytest.param(BEAMS, marks=slow)], ids=lambda s: s.method)
def test_fast_path_equals_padded_path(plain, settings):
    model = make_model().for_inference(False)
    eager = Predictor(model, mesh_of(), EOS, 4, {"inputs": 40}, compile_cost=0), plain[1]
    assert_same(
        predict(eager, INPUTS, settings), predict(eager, INPUTS, dataclasses.replace(settings, fast_path=False))
    )
    assert list(eager[0].shapes.values()) == [{(1, 16, 2), (1, 32, 2), (2, 48, 2), (4, 40, 1)}]


@pytest.mark.parametrize(
    "settings", [GREEDY, *(pytest.param(s, marks=slow) for s in (BEAMS, SAMPLES))], ids=lambda s: s.method
)
def test_shared_rows_and_stragglers_change_nothing(plain, settings, monkeypatch):
    monkeypatch.setattr(programs, "PATIENCE", 1)
    monkeypatch.setattr(predictor_module, "FIRST_CACHE_LENGTH", 64 if settings is GREEDY else 20)
    inputs = [ids for ids, _ in random_examples(99, longest=(32, 7))]
    settings = dataclasses.replace(settings, max_length=30)
    predictor, narrowed = Predictor(make_model().for_inference(False), mesh_of(), EOS, 32), []
    narrow = predictor._narrow
    predictor._narrow = lambda *arguments: narrowed.append(arguments[2]) or narrow(*arguments)
    found = predictor.predict(plain[1], inputs, settings)
    assert narrowed
    assert all(shape.per_sequence > 1 for shapes in predictor.shapes.values() for shape in shapes)
    assert_same(found, predictor.predict(plain[1], inputs, dataclasses.replace(settings, fast_path=False)))


@pytest.mark.parametrize("count", [0, 1, 3, 4, 5])
def test_any_number_of_inputs_gives_the_same_predictions(plain, reference, count):
    done = []
    assert best_tokens(predict(plain, INPUTS[:count], GREEDY, on_batch=done.append)) == reference[:count]
    assert [0, *done][-1] == count
    assert all(0 < size <= 4 for size in np.diff([0, *done]))


def test_a_beam_scores_its_penalised_log_likelihood(plain):
    for inputs, hypotheses in zip(INPUTS[:4], predict(plain, INPUTS, BEAMS), strict=False):
        pairs = [(inputs, hypotheses[i % len(hypotheses)].tokens) for i in range(len(INPUTS))]
        for (tokens, found, _), expected in zip(hypotheses, uncached_scores(pairs, LENGTH), strict=False):
            penalty = ((5 + len(tokens)) / 6) ** 0.6 if tokens[-1] == EOS else 1
            assert found == pytest.approx(expected / penalty, rel=1e-4)


def test_beams_find_the_same_past_by_masking_as_by_gathering(plain, monkeypatch):
    expected = predict(plain, INPUTS, BEAMS)
    monkeypatch.setattr(cache, "_MOST_MASKED_BEAMS", 1)
    assert_same(predict(make_predictor(), INPUTS, BEAMS), expected)


def test_beam_search_equals_exhaustive_search_on_a_tiny_vocabulary():
    architecture, length, inputs = dataclasses.replace(TINY, vocab_size=4), 4, np.array([2, 3, 3, 2, EOS])
    every = [[*start, EOS] for n in range(length) for start in itertools.product([0, 2, 3], repeat=n)]
    log_likelihoods = uncached_scores([(inputs, tokens) for tokens in every], length, architecture)
    scores = [value / ((5 + len(tokens)) / 6) ** 2.0 for value, tokens in zip(log_likelihoods, every, strict=True)]
    settings = DecodeSettings(max_length=length, num_beams=54, alpha=2.0, return_all=True)
    (found,) = predict(make_predictor(architecture=architecture), [inputs], settings)
    assert [h.tokens.tolist() for h in found] == [every[i] for i in np.argsort(scores)[::-1]]
    np.testing.assert_allclose([h.score for h in found], sorted(scores, reverse=True), rtol=1e-4)


@slow
def test_a_cache_that_grows_changes_nothing(plain, monkeypatch):
    expected = predict(plain, INPUTS, BEAMS)
    monkeypatch.setattr(predictor_module, "FIRST_CACHE_LENGTH", 3)
    assert_same(predict(plain, INPUTS, BEAMS), expected)


@slow
def test_samples_follow_the_seed_and_the_place_not_the_batch(plain):
    whole = predict(plain, INPUTS, SAMPLES)
    assert_same(predict(plain, INPUTS[6:], SAMPLES, indices=range(6, len(INPUTS))), whole[6:])
    assert best_tokens(predict(plain, INPUTS, dataclasses.replace(SAMPLES, seed=1))) != best_tokens(whole)


@pytest.mark.parametrize("fast_path", [True, False])
def test_scores_are_log_likelihoods(plain, fast_path):
    np.testing.assert_allclose(score(plain, PAIRS, fast_path=fast_path), uncached_scores(PAIRS, LENGTH), rtol=1e-5)


def test_padding_at_either_end_of_an_input_changes_nothing(plain, reference):
    inputs = [unpadded([0, 0, *ids, 0], plain[0]._model.architecture, "Input") for ids in INPUTS]
    assert best_tokens(predict(plain, inputs, GREEDY)) == reference


def test_weights_that_are_not_finite_are_refused(plain):
    predictor, weights = plain
    broken = weights._replace(arranged=weights.arranged | {"embedding": weights.arranged["embedding"] * np.nan})
    for settings in (GREEDY, BEAMS):
        with pytest.raises(UserError, match="not finite"):
            predictor.predict(broken, INPUTS, settings)


def test_decoding_stops_when_every_row_has_ended(plain, reference):
    predictor, weights = plain
    inputs, tokens = min(zip(INPUTS, reference, strict=True), key=lambda pair: len(pair[1]))
    rows, search = np.zeros((4, 32), np.int32), Sampler(LENGTH, EOS)
    rows[0, : len(inputs)] = inputs
    with jax.set_mesh(mesh_of()):
        memory = predictor._encode(weights, *map(predictor._put, (rows, (rows > 0).sum(1, keepdims=True))))
        end, _ = predictor._begin(search, LENGTH, weights, memory, np.uint32(0), predictor._put(np.arange(4)))
    assert int(end.step) == len(tokens) < LENGTH


@pytest.mark.parametrize("tied", [False, True])
def test_bfloat16_decoding_casts_no_weights(tied):
    architecture = dataclasses.replace(TINY, logits_via_embedding=tied)
    weights = make_predictor(architecture=architecture, dtype="bfloat16")[1]
    model, search = make_model(architecture=architecture, dtype="bfloat16").for_inference(False), Sampler(LENGTH, EOS)

    def run(weights, tokens):
        memory = programs.encode(model, weights, tokens, np.full((3, 1), 5))
        return programs.begin(model, search, LENGTH, weights, memory, 0, np.arange(3))

    matrices = {name: x for name, x in flatten(weights.arranged).items() if name.endswith("kernel")}
    matrices["embedding"] = weights.arranged["embedding"]
    assert {x.dtype.name for x in matrices.values()} == {"bfloat16"}
    text = jax.jit(run).lower(weights, np.ones((3, 5), np.int32)).as_text()
    assert not [x.shape for x in matrices.values() if f"<{'x'.join(map(str, x.shape))}xf32>" in text]


@slow
@pytest.mark.parametrize(
    "change", [{"logits_via_embedding": True, "mlp_activations": ("relu",)}, {"relative_bias_per_layer": True}], ids=str
)
def test_other_architectures_decode_as_uncached(change):
    architecture = dataclasses.replace(TINY, scale_attn_logits=True, **change)
    found = predict(make_predictor(architecture=architecture, fuse_qkv_params=False), INPUTS[:4], GREEDY)
    expected = uncached_greedy(INPUTS[:4], LENGTH, architecture)
    assert best_tokens(found) == expected
    scores = uncached_scores(list(zip(INPUTS, expected, strict=False)), LENGTH, architecture)
    np.testing.assert_allclose([best.score for (best,) in found], scores, rtol=1e-4)


@pytest.mark.parametrize(
    ("backend", "layout"),
    [
        ("plain", (2, 1, 2)),
        pytest.param("plain", (1, 4, 1), marks=slow),
        pytest.param("te", (1, 1, 1), marks=toolchain),
        pytest.param("te", (1, 2, 2), marks=toolchain),
    ],
    ids=str,
)
def test_back_ends_and_layouts_without_fp8_agree(plain, backend, layout):
    other = make_predictor(backend, mesh=mesh_of(*layout), batch_size=5)
    settings = SAMPLES if layout[1] == 4 else BEAMS
    assert_same(predict(other, INPUTS[:5], settings), predict(plain, INPUTS, settings)[:5])
    np.testing.assert_allclose(score(other, PAIRS[:5]), uncached_scores(PAIRS, LENGTH)[:5], rtol=1e-5)


@functools.cache
def learnt_scales(backend):
    state = flatten(make_model(backend).initial_fp8())
    return unflatten({name: x * 8 if name.endswith("_scale") else x for name, x in state.items()})


@pytest.mark.parametrize(
    ("backend", "delayed", "layout"),
    [
        ("xla_fp8", False, (1, 1, 1)),
        pytest.param("xla_fp8", True, (1, 2, 2), marks=slow),
        pytest.param("te_fp8", False, (1, 1, 1), marks=toolchain),
        pytest.param("te_fp8", True, (1, 2, 2), marks=toolchain),
    ],
    ids=str,
)
def test_fp8_decodes_any_batch_size_close_to_float32(backend, delayed, layout):
    mesh = mesh_of(*layout)
    fp8 = make_predictor(backend, mesh=mesh, batch_size=3, fp8=learnt_scales(backend) if delayed else None)
    found = predict(fp8, INPUTS, GREEDY)
    assert {shape.sequences for shapes in fp8[0].shapes.values() for shape in shapes} == {16 * layout[1]}
    pairs = list(zip(INPUTS, best_tokens(found), strict=True))
    errors = (np.array([best.score for (best,) in found]) - uncached_scores(pairs, LENGTH)) / [len(t) for _, t in pairs]
    assert 1e-3 < np.abs(errors).mean() < 0.25  # nats a token: FP8 is in use, and each token is still a likely one
