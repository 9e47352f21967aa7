"""Predicts and scores any number of token sequences, batch by batch, and returns the results in input order."""

import collections
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh

from t5x_te.backends.attention import UnfusedAttention
from t5x_te.backends.devices import on_gpu
from t5x_te.backends.fused import FusedAttention
from t5x_te.backends.t5_attention import T5Attention
from t5x_te.data.vocabulary import Vocabulary
from t5x_te.decoding import programs
from t5x_te.decoding.batching import Batch, Batcher, BatchShape, example_lengths, padded_tokens, power_of_two, round_up
from t5x_te.decoding.beam import BeamSearch, TransformersBeamSearch
from t5x_te.decoding.constraints import Constraints
from t5x_te.decoding.features import checked_features, checked_ids
from t5x_te.decoding.guide import Guide
from t5x_te.decoding.guiding import guide_for
from t5x_te.decoding.sampling import Sampler
from t5x_te.decoding.search import Search
from t5x_te.decoding.settings import DEFAULT_MAX_LENGTH, DecodeSettings, require_room
from t5x_te.decoding.weights import Weights
from t5x_te.errors import UserError, require_count
from t5x_te.model.model import Model
from t5x_te.parallel.mesh import batch_shards, sharding

# Every step reads the whole cache, and most predictions end long before the maximum, so it grows only when needed.
FIRST_CACHE_LENGTH = 64
_CACHE_GROWTH = 4
_BATCHES_FOR_STRAGGLERS = 3  # of one shape, from which a program for their stragglers pays off

# Compiling a shape takes as long as this many input tokens, divided by the width squared. The GPU's is a guess.
_COMPILE_COST = {"cpu": 1.6e9, "gpu": 1e12}

# In a sequence of this many tokens for each unit of width, attention takes as long as the encoder's matmuls.
_ATTENTION_PARITY = 3

_SHORTEST_TARGETS = 16  # the least length that targets are padded to on the fast path

OnBatch = Callable[[int], None]


class Hypothesis(NamedTuple):
    """A prediction and its score. `tokens` include the end mark. It is `truncated` if the length limit ended it."""

    tokens: np.ndarray
    score: float
    truncated: bool = False


class Predictor:
    """A model's compiled prediction programs. All processes of a job make the same calls and get the same results.

    Args:
      model: From `Model.for_inference`.
      lengths: What "inputs" and "targets" are padded to without the fast path; None is the longest of each call.
      compile_cost: See `Batcher`; None estimates it for the model and the device.
      vocabulary: Needed only to hold predictions to choices or a pattern.
    """

    def __init__(
        self,
        model: Model,
        mesh: Mesh,
        eos_id: int,
        batch_size: int,
        lengths: Mapping[str, int] | None = None,
        compile_cost: float | None = None,
        vocabulary: Vocabulary | None = None,
    ) -> None:
        require_count("The batch size", batch_size)
        if compile_cost is None:
            compile_cost = _COMPILE_COST["gpu" if on_gpu(mesh) else "cpu"] / model.architecture.emb_dim**2
        self._model = model
        self._mesh = mesh
        self._eos_id = eos_id
        self._vocabulary = vocabulary
        self._lengths = dict(lengths or {})
        sequence_multiple = batch_shards(mesh) * model.backend.settings.shape_multiple
        parity: float = _ATTENTION_PARITY * model.architecture.emb_dim
        if isinstance(model.backend.attention, T5Attention):  # It skips masked tiles, so packing costs it nothing.
            parity = math.inf
        self._batcher = Batcher(batch_size, sequence_multiple, compile_cost, parity)
        self.shapes: dict[Search | str, set[BatchShape]] = collections.defaultdict(set)

        self._encode = jax.jit(functools.partial(programs.encode, model))
        self._begin = jax.jit(functools.partial(programs.begin, model), static_argnums=(0, 1))
        self._decode = jax.jit(functools.partial(programs.decode, model), static_argnums=(0, 1))
        self._narrow = jax.jit(programs.narrow)
        self._score = jax.jit(functools.partial(programs.log_likelihoods, model))
        self._hidden_states = jax.jit(functools.partial(programs.hidden_states, model))
        # Fused kernels limit lengths and segment ids, and save little beside the memory that all the logits take.
        unfused = dataclasses.replace(model, backend=dataclasses.replace(model.backend, attention=UnfusedAttention()))
        self._logits = jax.jit(functools.partial(programs.all_logits, unfused))

    def predict(
        self,
        weights: Weights,
        inputs: Sequence[Any],
        settings: DecodeSettings,
        indices: Sequence[int] | None = None,
        on_batch: OnBatch | None = None,
    ) -> list[list[Hypothesis]]:
        """Each input's hypotheses, best first: all of them with `return_all`, else one.

        Args:
          indices: Each input's index in a longer list, which with the seed decides its samples.
          on_batch: Called after each batch with the number of inputs done.
        """
        search = self._search(settings)
        guide = self._guide(settings, search.max_length)
        placed_guide = jax.tree.map(self._replicated, guide)
        inputs = self._checked(inputs, "Input")
        global_indices = np.arange(len(inputs)) if indices is None else np.asarray(indices)
        seed = np.uint32(settings.seed % 2**32)
        wanted = None if settings.return_all else 1
        results: list[list[Hypothesis]] = [[] for _ in inputs]
        batches = self._batches(search, inputs, settings.fast_path)
        uses = collections.Counter(shape for shape, _ in batches)
        for shape, examples in _with_progress(batches, on_batch):
            arrays = _tokens_and_lengths(inputs, examples, shape)
            batch_indices = self._put(np.resize(global_indices[examples], shape.capacity))
            stragglers = self._stragglers(shape, uses[shape]) if settings.fast_path else 0
            with jax.set_mesh(self._mesh):
                tokens, scores = self._search_batch(
                    search, placed_guide, weights, arrays, seed, batch_indices, stragglers
                )
            _require_finite(scores[: len(examples), 0])
            for slot, example in enumerate(examples):
                found = zip(tokens[slot, :wanted], scores[slot, :wanted].tolist(), strict=True)
                results[example] = [
                    self._hypothesis(ids, score, settings, guide) for ids, score in found if score > -np.inf
                ]
        return results

    def score(
        self,
        weights: Weights,
        inputs: Sequence[Any],
        targets: Sequence[Any],
        fast_path: bool = True,
        on_batch: OnBatch | None = None,
        rival: int | None = None,
    ) -> list[float]:
        """The log-likelihood of each target, end mark included, given its input; or log-odds against a `rival` id."""
        if len(inputs) != len(targets):
            raise UserError(f"There are {len(inputs)} inputs but {len(targets)} targets. Give one target for each.")
        inputs = self._checked(inputs, "Input")
        targets = self._checked(targets, "Target")
        batches = self._batches("score", inputs, fast_path)
        # Batches of one shape also share a target length, so that they share a program.
        shortest = _SHORTEST_TARGETS if fast_path else self._lengths.get("targets", 1)
        longest: dict[BatchShape, int] = collections.defaultdict(lambda: shortest)
        for shape, examples in batches:
            longest[shape] = max(longest[shape], *(len(targets[example]) for example in examples))
        scores = np.zeros(len(inputs))
        for shape, examples in _with_progress(batches, on_batch):
            target_length = power_of_two(longest[shape]) if fast_path else longest[shape]
            input_arrays = _tokens_and_lengths(inputs, examples, shape)
            target_arrays = _tokens_and_lengths(targets, examples, BatchShape(shape.sequences, target_length))
            with jax.set_mesh(self._mesh):
                found = self._score(weights, *map(self._put, input_arrays + target_arrays), rival)
            scores[examples] = np.asarray(found)[: len(examples)]
        _require_finite(scores)
        return scores.tolist()

    def encode(self, weights: Weights, inputs: Sequence[Any]) -> Iterator[tuple[int, np.ndarray]]:
        """Each input's index with the encoder's output for it, float32 [tokens, width], in no particular order."""
        inputs = self._checked(inputs, "Input")
        for shape, examples in self._batches("encode", inputs, fast_path=True):
            arrays = _tokens_and_lengths(inputs, examples, shape)
            with jax.set_mesh(self._mesh):
                states = np.asarray(self._hidden_states(weights, *map(self._put, arrays)))
            for slot, example in enumerate(examples):
                own_states = states[slot, : len(inputs[example])]
                _require_finite(own_states)
                yield example, own_states.copy()

    def logits(self, weights: Weights, features: Mapping[str, Any]) -> np.ndarray:
        """Float32 logits [sequences, target length, vocabulary] of seqio's features, packed or padded in any way."""
        features = checked_features(features, self._model.architecture)
        sequences = len(features["encoder_input_tokens"])
        padding = [(0, round_up(sequences, self._batcher.sequence_multiple) - sequences), (0, 0)]
        with jax.set_mesh(self._mesh):
            batch = {name: self._put(np.pad(value, padding)) for name, value in features.items()}
            return np.asarray(self._logits(weights, batch))[:sequences].copy()

    def _search(self, settings: DecodeSettings) -> Search:
        length = settings.max_length or self._lengths.get("targets", DEFAULT_MAX_LENGTH)
        count = settings.num_beams
        require_room(settings.min_length, length)
        rules = settings.rules
        start_id = self._model.architecture.start_id if rules.start_id is None else rules.start_id
        end_ids = self._end_ids(settings)
        constraints = Constraints(
            settings.min_length, settings.no_repeat_ngram_size, settings.repetition_penalty, rules
        )
        if settings.method == "beam":
            wanted = count if settings.return_all else 1
            beam_search = TransformersBeamSearch if rules.ranking == "transformers" else BeamSearch
            return beam_search(length, end_ids, count, settings.alpha, wanted, start_id, constraints)
        return Sampler(
            length, end_ids, count, settings.temperature, settings.top_k, settings.top_p, start_id, constraints
        )

    def _guide(self, settings: DecodeSettings, max_length: int) -> Guide | None:
        if not settings.is_guided:
            return None
        assert self._vocabulary is not None, "choices and patterns need the vocabulary"
        return guide_for(settings, self._vocabulary, max_length).for_logits(self._model.architecture.vocab_size)

    def _end_ids(self, settings: DecodeSettings) -> tuple[int, ...]:
        return tuple(sorted({self._eos_id, *settings.rules.end_ids}))

    def _checked(self, sequences: Sequence[Any], name: str) -> list[np.ndarray]:
        return [checked_ids(ids, self._model.architecture.vocab_size, f"{name} {i}") for i, ids in enumerate(sequences)]

    def _batches(self, program: Search | str, inputs: Sequence[np.ndarray], fast_path: bool) -> list[Batch]:
        lengths = [len(ids) for ids in inputs]
        if fast_path:
            is_search = not isinstance(program, str)
            # cuDNN would widen its heads for packed sequences, and has been checked on unpacked ones only.
            pack = is_search and not isinstance(self._model.backend.attention, FusedAttention)
            batches = self._batcher.by_length(lengths, self.shapes[program], pack)
        else:
            batches = self._batcher.in_order(len(inputs), max([self._lengths.get("inputs", 1), *lengths]))
        self.shapes[program].update(batch.shape for batch in batches)
        return batches

    def _search_batch(
        self,
        search: Search,
        guide: Guide | None,
        weights: Weights,
        arrays: Sequence[np.ndarray],
        seed: np.uint32,
        indices: jax.Array,
        stragglers: int,
    ) -> tuple[np.ndarray, np.ndarray]:
        """One batch's tokens and scores.

        The cache grows as it fills. Once at most `stragglers` inputs are unfinished, they go on in a smaller batch.
        """
        memory = self._encode(weights, *map(self._put, arrays))
        positions = min(FIRST_CACHE_LENGTH, search.max_length)
        decoding, result = self._begin(search, positions, weights, memory, seed, indices, stragglers, guide)
        tokens = np.array(result.tokens)
        scores = np.array(result.scores)
        slots = np.arange(len(result.final))  # where the inputs being decoded were in the whole batch
        while len(unfinished := np.flatnonzero(~np.asarray(result.final))):
            if len(unfinished) <= stragglers:
                slots = np.resize(unfinished, stragglers)
                stragglers = 0
                memory, decoding = self._narrow(memory, decoding, slots)
            if np.asarray(decoding.step) == positions:
                positions = min(positions * _CACHE_GROWTH, search.max_length)
            decoding, result = self._decode(search, positions, weights, memory, decoding, stragglers, guide)
            tokens[slots] = np.asarray(result.tokens)
            scores[slots] = np.asarray(result.scores)
        return tokens, scores

    def _stragglers(self, shape: BatchShape, batches: int) -> int:
        """How many inputs may be left to a small batch. That takes another program, and on a GPU may save no time."""
        if on_gpu(self._mesh) or self._mesh.size > 1 or batches < _BATCHES_FOR_STRAGGLERS:
            return 0
        multiple = self._batcher.sequence_multiple
        return shape.capacity // 8 // multiple * multiple

    def _put(self, batch: np.ndarray) -> jax.Array:
        """A host array sharded by batch. Every process holds all of it, and gives its devices their shards."""
        batch = batch.astype(np.int32)
        return jax.make_array_from_callback(batch.shape, sharding(self._mesh, "batch"), batch.__getitem__)

    def _replicated(self, table: np.ndarray) -> jax.Array:
        return jax.make_array_from_callback(table.shape, sharding(self._mesh), table.__getitem__)

    def _hypothesis(
        self, tokens: np.ndarray, score: float, settings: DecodeSettings, guide: Guide | None
    ) -> Hypothesis:
        ends = np.flatnonzero(np.isin(tokens, self._end_ids(settings)))
        if len(ends) == 0:
            return Hypothesis(tokens.copy(), score, truncated=True)
        length = int(ends[0]) + 1
        if guide is None:
            end_was_forced = bool(settings.rules.forced_last_ids) and length == len(tokens)
        else:
            end_was_forced = guide.was_hurried(tokens[:length])
        return Hypothesis(tokens[:length].copy(), score, truncated=end_was_forced)


def _tokens_and_lengths(
    token_ids: Sequence[np.ndarray], examples: np.ndarray, shape: BatchShape
) -> tuple[np.ndarray, np.ndarray]:
    return padded_tokens(token_ids, examples, shape), example_lengths(token_ids, examples, shape)


def _with_progress(batches: Sequence[Batch], on_batch: OnBatch | None) -> Iterator[Batch]:
    done = 0
    for batch in batches:
        yield batch
        done += len(batch.examples)
        if on_batch is not None:
            on_batch(done)


def _require_finite(scores: np.ndarray) -> None:
    if not np.isfinite(scores).all():
        raise UserError(
            "The model's output is not finite, so its predictions would mean nothing. "
            "Its weights may hold NaN or infinity; use an earlier checkpoint."
        )
