"""Predicts and scores any number of token sequences, batch by batch, and returns the results in input order."""

import collections
import dataclasses
import functools
import logging
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np
from jax.sharding import Mesh

from t5x_te.backends.attention import UnfusedAttention
from t5x_te.backends.devices import is_out_of_memory, on_gpu
from t5x_te.backends.fused import FusedAttention
from t5x_te.backends.t5_attention import T5Attention
from t5x_te.data.vocabulary import Vocabulary
from t5x_te.decoding import batch_size as auto_batch
from t5x_te.decoding import fp8, programs
from t5x_te.decoding.batch_size import BatchSize, Work
from t5x_te.decoding.batching import Batch, Batcher, BatchShape, example_lengths, padded_tokens, power_of_two, round_up
from t5x_te.decoding.beam import BeamSearch, TransformersBeamSearch
from t5x_te.decoding.cache import EncoderMemory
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

logger = logging.getLogger(__name__)

T = TypeVar("T")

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
      batch_size: "auto" is chosen for each call, from the free memory and the inputs.
      lengths: What "inputs" and "targets" are padded to without the fast path; None is the longest of each call.
      compile_cost: See `Batcher`; None estimates it for the model and the device.
      vocabulary: Needed only to hold predictions to choices or a pattern.
    """

    def __init__(
        self,
        model: Model,
        mesh: Mesh,
        eos_id: int,
        batch_size: BatchSize,
        lengths: Mapping[str, int] | None = None,
        compile_cost: float | None = None,
        vocabulary: Vocabulary | None = None,
    ) -> None:
        self._is_automatic = batch_size == "auto" and auto_batch.has_memory_limit(mesh)
        if batch_size == "auto":
            batch_size = auto_batch.USUAL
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
        self._logged_sizes: set[int] = set()
        self._size_limit = math.inf  # lowered when a batch runs out of memory

        stepping = fp8.for_decoding(model)
        whole = fp8.for_whole_sequences(model)
        self._encode = jax.jit(functools.partial(programs.encode, whole))
        self._begin = jax.jit(functools.partial(programs.begin, stepping), static_argnums=(0, 1))
        self._decode = jax.jit(functools.partial(programs.decode, stepping), static_argnums=(0, 1))
        self._narrow = jax.jit(programs.narrow)
        self._score = jax.jit(functools.partial(programs.log_likelihoods, whole))
        self._hidden_states = jax.jit(functools.partial(programs.hidden_states, whole))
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
        search = self.search(settings)
        guide = self.guide(settings, search.max_length)
        placed_guide = jax.tree.map(self._replicated, guide)
        inputs = self._checked(inputs, "Input")
        global_indices = np.arange(len(inputs)) if indices is None else np.asarray(indices)
        seed = np.uint32(settings.seed % 2**32)
        wanted = None if settings.return_all else 1
        results: list[list[Hypothesis]] = [[] for _ in inputs]
        with jax.set_mesh(self._mesh):
            step_weights = fp8.quantized(self._model, weights)

        def search_batch(batch: Batch, alike: Sequence[Batch]) -> tuple[np.ndarray, np.ndarray]:
            shape, examples = batch
            memory = self._encode(weights, *map(self._put, _tokens_and_lengths(inputs, examples, shape)))
            batch_indices = self._put(np.resize(global_indices[examples], shape.capacity))
            stragglers = self._stragglers(shape, len(alike)) if settings.fast_path else 0
            return self._search_batch(search, placed_guide, step_weights, memory, seed, batch_indices, stragglers)

        work = work_of(search, self._longest(inputs, settings.fast_path))
        for examples, (tokens, scores) in self._run(search, inputs, work, settings.fast_path, search_batch, on_batch):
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
        shortest = _SHORTEST_TARGETS if fast_path else self._lengths.get("targets", 1)

        def target_length(examples: Iterable[int]) -> int:
            longest = max([shortest, *(len(targets[example]) for example in examples)])
            return power_of_two(longest) if fast_path else longest

        shared_lengths: dict[BatchShape, int] = {}  # so that batches of one shape share a program

        def score_batch(batch: Batch, alike: Sequence[Batch]) -> np.ndarray:
            shape, examples = batch
            if shared_lengths.get(shape, 0) < target_length(examples):  # Halving gives a shape other examples.
                shared_lengths[shape] = max(target_length(other.examples) for other in alike)
            input_arrays = _tokens_and_lengths(inputs, examples, shape)
            target_arrays = _tokens_and_lengths(targets, examples, BatchShape(shape.sequences, shared_lengths[shape]))
            return np.asarray(self._score(weights, *map(self._put, input_arrays + target_arrays), rival))

        scores = np.zeros(len(inputs))
        work = Work(self._longest(inputs, fast_path), target_length(range(len(targets))), 1, programs.SCORED_POSITIONS)
        for examples, found in self._run("score", inputs, work, fast_path, score_batch, on_batch):
            scores[examples] = found[: len(examples)]
        _require_finite(scores)
        return scores.tolist()

    def encode(self, weights: Weights, inputs: Sequence[Any]) -> Iterator[tuple[int, np.ndarray]]:
        """Each input's index with the encoder's output for it, float32 [tokens, width], in no particular order."""
        inputs = self._checked(inputs, "Input")

        def encode_batch(batch: Batch, alike: Sequence[Batch]) -> np.ndarray:
            arrays = _tokens_and_lengths(inputs, batch.examples, batch.shape)
            return np.asarray(self._hidden_states(weights, *map(self._put, arrays)))

        for examples, states in self._run("encode", inputs, Work(self._longest(inputs, True)), True, encode_batch):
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

    def search(self, settings: DecodeSettings) -> Search:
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

    def guide(self, settings: DecodeSettings, max_length: int) -> Guide | None:
        if not settings.is_guided:
            return None
        assert self._vocabulary is not None, "choices and patterns need the vocabulary"
        return guide_for(settings, self._vocabulary, max_length).for_logits(self._model.architecture.vocab_size)

    def _end_ids(self, settings: DecodeSettings) -> tuple[int, ...]:
        return tuple(sorted({self._eos_id, *settings.rules.end_ids}))

    def _checked(self, sequences: Sequence[Any], name: str) -> list[np.ndarray]:
        return [checked_ids(ids, self._model.architecture.vocab_size, f"{name} {i}") for i, ids in enumerate(sequences)]

    def _longest(self, inputs: Sequence[np.ndarray], fast_path: bool) -> int:
        """The length that the longest input is padded to, at least."""
        return max([1 if fast_path else self._lengths.get("inputs", 1), *map(len, inputs)])

    def _run(
        self,
        program: Search | str,
        inputs: Sequence[np.ndarray],
        work: Work,
        fast_path: bool,
        run_batch: Callable[[Batch, Sequence[Batch]], T],
        on_batch: OnBatch | None = None,
    ) -> Iterator[tuple[np.ndarray, T]]:
        """Each batch's examples, and what `run_batch` makes of that batch and all those of its shape.

        An automatic batch size is halved if memory runs out after all, as when another program shares the GPU.
        """
        is_done = np.zeros(len(inputs), bool)
        done = 0
        while len(left := np.flatnonzero(~is_done)):
            batcher = self._sized_batcher(program, len(left), work)
            lengths = [len(inputs[example]) for example in left.tolist()]
            if fast_path:
                planned = batcher.by_length(lengths, self.shapes[program], self._packs(program))
            else:
                planned = batcher.in_order(len(left), work.input_length)
            by_shape = collections.defaultdict(list)
            batches = [Batch(shape, left[examples]) for shape, examples in planned]
            for batch in batches:
                by_shape[batch.shape].append(batch)
            for batch in batches:
                try:
                    with jax.set_mesh(self._mesh):
                        result = run_batch(batch, by_shape[batch.shape])
                except Exception as error:
                    if not is_out_of_memory(error) or not self._can_halve(batch.shape):
                        raise
                    self._size_limit = batch.shape.capacity // 2
                    logger.warning("A batch of %d ran out of memory, so it is halved.", batch.shape.capacity)
                    break
                self.shapes[program].add(batch.shape)
                is_done[batch.examples] = True
                done += len(batch.examples)
                yield batch.examples, result
                if on_batch is not None:
                    on_batch(done)

    def _sized_batcher(self, program: Search | str, count: int, work: Work) -> Batcher:
        if not self._is_automatic:
            return self._batcher
        compiled = max((shape.capacity for shape in self.shapes[program]), default=0)
        wanted = auto_batch.worth_compiling(count, compiled)
        free = auto_batch.free_memory(self._mesh)
        size = int(min(auto_batch.that_fits(self._model, self._mesh, work, free, wanted), self._size_limit))
        if size not in self._logged_sizes:
            self._logged_sizes.add(size)
            logger.info(
                "Predicting in batches of up to %d, for %d inputs of up to %d tokens and %.1f GB of free memory.",
                *(size, count, work.input_length, free / 1e9),
            )
        return dataclasses.replace(self._batcher, batch_size=size)

    def _can_halve(self, shape: BatchShape) -> bool:
        """Not on several devices, where the others would be left waiting in a collective."""
        return self._is_automatic and self._mesh.size == 1 and shape.capacity >= 2 * self._batcher.sequence_multiple

    def _packs(self, program: Search | str) -> bool:
        """cuDNN would widen its heads for packed sequences, and has been checked on unpacked ones only."""
        return not isinstance(program, str) and not isinstance(self._model.backend.attention, FusedAttention)

    def _search_batch(
        self,
        search: Search,
        guide: Guide | None,
        weights: Weights,
        memory: EncoderMemory,
        seed: np.uint32,
        indices: jax.Array,
        stragglers: int,
    ) -> tuple[np.ndarray, np.ndarray]:
        """One batch's tokens and scores.

        The cache grows as it fills. Once at most `stragglers` inputs are unfinished, they go on in a smaller batch.
        """
        lengths = iter(cache_lengths(search.max_length))
        positions = next(lengths)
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
                positions = next(lengths)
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


def cache_lengths(max_length: int) -> list[int]:
    """The lengths through which a cache grows."""
    lengths = [min(FIRST_CACHE_LENGTH, max_length)]
    while lengths[-1] < max_length:
        lengths.append(min(lengths[-1] * _CACHE_GROWTH, max_length))
    return lengths


def work_of(search: Search, input_length: int) -> Work:
    return Work(input_length, search.max_length, search.hypotheses, logit_rows=search.hypotheses)


def _tokens_and_lengths(
    token_ids: Sequence[np.ndarray], examples: np.ndarray, shape: BatchShape
) -> tuple[np.ndarray, np.ndarray]:
    return padded_tokens(token_ids, examples, shape), example_lengths(token_ids, examples, shape)


def _require_finite(scores: np.ndarray) -> None:
    if not np.isfinite(scores).all():
        raise UserError(
            "The model's output is not finite, so its predictions would mean nothing. "
            "Its weights may hold NaN or infinity; use an earlier checkpoint."
        )
