"""The Python API: `t5x_te.load`, and the model that it and `t5x_te.fit` return."""

import dataclasses
import functools
import logging
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from t5x_te.backends.settings import BackendSettings
from t5x_te.checkpoints.conversion import convert
from t5x_te.checkpoints.decoding_record import own_decoding
from t5x_te.checkpoints.hf import sentence
from t5x_te.checkpoints.opening import open_checkpoint
from t5x_te.checkpoints.source import Checkpoint
from t5x_te.checkpoints.task_record import ignores_instructions, recorded_fields, recorded_macros
from t5x_te.data.fields import RELEVANCE_WORDS
from t5x_te.data.in_memory import python_records
from t5x_te.data.tokenizer import vocabulary_from_name
from t5x_te.data.vocabulary import Vocabulary
from t5x_te.decoding.batch_size import BatchSize
from t5x_te.decoding.features import unpadded
from t5x_te.decoding.generate_arguments import settle_arguments
from t5x_te.decoding.predictor import Predictor
from t5x_te.decoding.weights import Weights
from t5x_te.errors import UserError, require_choice, require_count
from t5x_te.model.model import Model
from t5x_te.model.options import ModelOptions
from t5x_te.parallel.mesh import MeshSettings
from t5x_te.parallel.processes import process_count
from t5x_te.runs.predict import text as predict_text
from t5x_te.runs.predict.loaded_checkpoint import loaded_checkpoint, with_factors_in_memory
from t5x_te.runs.predict.setup import set_up_prediction
from t5x_te.runs.resolving import require_decoder
from t5x_te.runs.settings import ModelSettings
from t5x_te.tasks.text_to_text import fill_template, fits_template

Texts = Iterable[str | Iterable[int] | Mapping[str, Any]]

logger = logging.getLogger(__name__)


class LoadedModel:
    """Takes lists of texts, of any number and length, and truncates none. In place of a text, token ids are taken
    as they are, with no end mark added, and a dict of columns fills the template that the model was trained with.
    So does each row of a pandas frame or a `datasets.Dataset`.

    Attributes:
      step: The checkpoint's; 0 for Hugging Face weights.
      history: From `fit`: an entry for each step with metrics. Otherwise empty.
    """

    def __init__(
        self, model: Model, vocabulary: Vocabulary, checkpoint: Checkpoint, predictor: Predictor, weights: Weights
    ) -> None:
        architecture = model.architecture
        self.architecture = architecture
        self.vocabulary = vocabulary
        self.step = checkpoint.step
        self.history: list[dict[str, float]] = []
        self._model = model
        self._checkpoint = checkpoint
        self._predictor = predictor
        self._weights = weights
        self._trained_with = recorded_macros(checkpoint.hf_settings)
        self._fields = recorded_fields(checkpoint.hf_settings)
        self._ignores_instructions = ignores_instructions(checkpoint.hf_settings)
        self._sentence_modules = functools.cache(
            functools.partial(sentence.modules_for, checkpoint.sentence_folder, architecture.emb_dim, checkpoint.path)
        )
        self._own_decoding = own_decoding(checkpoint)
        self._warned = False

    def generate(
        self,
        inputs: Texts | None = None,
        max_length: int | None = None,
        num_beams: int | None = None,
        *,
        algorithm: str = "auto",
        alpha: float | None = None,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int = 0,
        return_all: bool = False,
        fast_path: bool = True,
        min_length: int | None = None,
        no_repeat_ngram_size: int | None = None,
        repetition_penalty: float | None = None,
        generation_config: Mapping[str, Any] | None = None,
        use_generation_config: bool = True,
        choices: Iterable[str] | None = None,
        pattern: str | re.Pattern[str] | None = None,
        return_scores: bool = False,
        **transformers_arguments: Any,
    ) -> Any:
        """A text for each input; with `return_all`, a list of them, best first.

        None leaves a setting to the model: to its generation config, or to the run that trained it. See
        `DecodeSettings` for the meanings.

        Args:
          choices, pattern: Every text is one of the choices, or matches the regular expression as in `re.fullmatch`.
          return_scores: Return (texts, scores), with a score in the place of each text: its log-likelihood, which a
            beam search divides by its length penalty.
          transformers_arguments: Such as `max_new_tokens`, `do_sample` or `bad_words_ids`, with their meanings in
            transformers. `num_return_sequences=n` gives one flat list, with n texts for each input in turn.
        """
        require_decoder(self.architecture)
        ours = {
            "algorithm": algorithm,
            "max_length": max_length,
            "num_beams": num_beams,
            "alpha": alpha,
            "temperature": temperature,
            "top_k": top_k,
            "top_p": top_p,
            "seed": seed,
            "return_all": return_all,
            "fast_path": fast_path,
            "min_length": min_length,
            "no_repeat_ngram_size": no_repeat_ngram_size,
            "repetition_penalty": repetition_penalty,
            "generation_config": generation_config,
            "use_generation_config": use_generation_config,
            "choices": choices,
            "pattern": pattern,
        }
        settings, sequences = settle_arguments(ours, transformers_arguments, self._own_decoding)
        found = self._predictor.predict(self._weights, self._encode(inputs, "inputs"), settings)
        predict_text.warn_of_cut_off(predict_text.count_cut_off(found), len(found), "max_length")
        texts = [[predict_text.text_of(one, self.vocabulary, settings) for one in hypotheses] for hypotheses in found]
        scores = [[one.score for one in hypotheses] for hypotheses in found]
        if not return_all:
            texts = _first_of_each(texts, sequences or 1)
            scores = _first_of_each(scores, sequences or 1)
        return (texts, scores) if return_scores else texts

    def score(self, inputs: Texts, targets: Texts) -> np.ndarray:
        """The log-likelihood of each target, end mark included, given its input."""
        require_decoder(self.architecture)
        pairs = self._encode(inputs, "inputs"), self._encode(targets, "targets")
        return np.array(self._predictor.score(self._weights, *pairs))

    def classify(self, inputs: Texts, labels: Sequence[str] | None = None) -> np.ndarray:
        """[inputs, labels]: each label's likelihood as the target, normalised over the labels.

        `labels` default to those that the model was trained with, in their order. A reranker's are "false" and
        "true", of which only the first tokens count, so the second probability is the sigmoid of its score.
        """
        require_decoder(self.architecture)
        if labels is None:
            trained = RELEVANCE_WORDS[::-1] if self._fields.are_candidates else self._trained_with.get("LABELS", ())
            labels = list(dict.fromkeys(map(str, trained.values() if isinstance(trained, Mapping) else trained)))
        sources = self._encode(inputs, "inputs")
        targets = self._encode(labels, "labels")
        if self._fields.are_candidates and set(map(str, labels)) == set(RELEVANCE_WORDS):
            targets = [target[:1] for target in targets]  # Ranking trains nothing after it, not even the end mark.
        if len(targets) < 2:
            raise UserError("classify needs two labels or more, such as ['negative', 'positive'].")
        if len({tuple(target) for target in targets}) < len(targets):
            raise UserError(f"Two of the labels {labels!r} are the same tokens in this vocabulary. Use other words.")
        repeated = [source for source in sources for _ in targets]
        scores = np.reshape(self._predictor.score(self._weights, repeated, targets * len(sources)), (-1, len(targets)))
        likelihoods = np.exp(scores - scores.max(axis=1, keepdims=True))
        return likelihoods / likelihoods.sum(axis=1, keepdims=True)

    def logits(self, features: Mapping[str, Any]) -> np.ndarray:
        """seqio's features, packed or not, with padding anywhere -> float32 [sequences, target length, vocabulary]."""
        require_decoder(self.architecture)
        return self._predictor.logits(self._weights, features)

    def encode(self, inputs: Texts, pooling: str | None = "auto") -> Any:
        """A float32 [tokens, width] for each input or, where the tokens are pooled, [inputs, width].

        "auto" applies a sentence-transformers model's own modules, and pools no other model. None never pools.
        """
        modules = self._sentence_modules(pooling)
        if modules is None:
            by_index = dict(self._predictor.encode(self._weights, self._encode(inputs, "inputs")))
            return [by_index[index] for index in range(len(by_index))]
        sequences = modules.truncated(self._encode(inputs, "inputs", modules.text))
        vectors = np.empty((len(sequences), modules.width), np.float32)
        for index, states in self._predictor.encode(self._weights, sequences):
            vectors[index] = modules.vector(states)
        return vectors

    def export(self, destination: str | os.PathLike[str], to: str = "hf", dtype: str | None = None) -> None:
        """Writes this model into a new folder, as `t5x-te convert --weights_only` does, even if its files are gone.

        Args:
          to: "hf", "t5x" or "native", which merge any adapters, or "peft" for the adapters alone.
          dtype: Of the weights: "float32", "bfloat16", or None for the checkpoint's.
        """
        require_choice("to", to, ("hf", "t5x", "native", "peft"))
        if dtype is not None:
            require_choice("dtype", dtype, ("float32", "bfloat16"))
        if process_count() > 1:
            raise UserError(
                f"export needs the whole model in one process. Run `t5x-te convert` on {self._checkpoint.path}."
            )
        checkpoint = loaded_checkpoint(self._checkpoint, self._model, self._weights)
        checkpoint = dataclasses.replace(checkpoint, vocabulary=self.vocabulary)
        convert(checkpoint, os.fspath(destination), to, dtype, weights_only=True)

    def _encode(self, texts: Texts | None, name: str, prepared: Callable[[str], str] = str) -> list[Any]:
        if isinstance(texts, str | bytes | Mapping) or not isinstance(texts, Iterable):
            raise UserError(f"{name} is a {type(texts).__name__}; give a list of texts, even for one.")
        items = list(python_records(texts))
        if name == "inputs":
            items = [self._as_trained(item) for item in items]
        elif any(isinstance(item, Mapping) for item in items):
            raise UserError(f"{name} holds whole rows. Give just their texts, such as frame['target'].")
        marked = iter(self.vocabulary.encode_marked([prepared(item) for item in items if isinstance(item, str)]))
        return [
            next(marked) if isinstance(item, str) else unpadded(item, self.architecture, f"{name[:-1].title()} {index}")
            for index, item in enumerate(items)
        ]

    def _as_trained(self, item: Any) -> Any:
        template = self._trained_with.get("TEMPLATE", "{inputs}")
        if isinstance(item, Mapping):
            columns = self._trained_with.get("COLUMNS")
            return fill_template(template, columns, item, self._ignores_instructions, self._fields)
        if isinstance(item, str) and not self._warned and not fits_template(template, item):
            self._warned = True
            logger.warning(
                "The model was trained on inputs of the form %r, and %r is not. Give it in that form, or as a dict "
                "of its columns.",
                template,
                item[:60],
            )
        return item


def _first_of_each(lists: Sequence[list[Any]], count: int) -> list[Any]:
    """The first `count` entries of each input's list, in one list."""
    for index, entries in enumerate(lists):
        if len(entries) < count:
            raise UserError(
                f"num_return_sequences is {count}, but the search found only {len(entries)} for input {index}. "
                "Lower it, or use return_all=True, which gives each input as many as were found."
            )
    return [entry for entries in lists for entry in entries[:count]]


def load(
    checkpoint: str | os.PathLike[str],
    dtype: str = "auto",
    vocabulary: str | os.PathLike[str] | Vocabulary | None = None,
    *,
    batch_size: BatchSize = "auto",
    enable_fp8: bool = False,
    emulate: bool = False,
    scale_attn_logits: bool | None = None,
    tp_size: int = 1,
    fsdp_size: int = 1,
) -> LoadedModel:
    """Loads a model onto all visible devices. `ENABLE_TE=1` in the environment selects Transformer Engine.

    Args:
      checkpoint: One of ours, a run's folder (its best, else its latest), T5X's, or a Hugging Face model.
      dtype: "float32", "bfloat16", or "auto" for bfloat16 on a GPU and float32 on a CPU.
      vocabulary: For a checkpoint that has none, the one that it was trained with; see `vocabulary_from_name`.
      batch_size: Inputs at once, over all devices. "auto" is 32 on a CPU, and on a GPU follows its free memory.
      emulate: Run Transformer Engine's JAX fallbacks where there is no GPU.
      scale_attn_logits: True for a T5X checkpoint that was trained with it, which its files do not record.
      tp_size, fsdp_size: Devices that split the model between them.
    """
    if batch_size != "auto":
        require_count("batch_size", batch_size)
    if isinstance(vocabulary, str | os.PathLike):
        vocabulary = vocabulary_from_name(os.fspath(vocabulary))
    settings = ModelSettings(
        vocabulary=vocabulary,
        scale_attn_logits=scale_attn_logits,
        options=ModelOptions(dtype=dtype if isinstance(dtype, str) else np.dtype(dtype).name),
        backend=BackendSettings(enable_fp8=enable_fp8, emulate=emulate),
        mesh=MeshSettings(model=tp_size, fsdp=fsdp_size),
    )
    opened = open_checkpoint(os.fspath(checkpoint))
    if vocabulary is None and opened.vocabulary is None:
        raise UserError(
            f"{opened.path} has no vocabulary. Pass the one that it was trained with as `vocabulary`: its "
            "tokenizer.json, SentencePiece file or hub name."
        )
    return open_model(settings, opened, batch_size)


def open_model(settings: ModelSettings, opened: Checkpoint, batch_size: BatchSize = "auto") -> LoadedModel:
    opened = with_factors_in_memory(opened)
    setup = set_up_prediction(settings, opened).verified()
    model, weights = setup.load()
    predictor = Predictor(model, setup.mesh, setup.vocabulary.eos_id, batch_size, vocabulary=setup.vocabulary)
    return LoadedModel(model, setup.vocabulary, opened, predictor, weights)
