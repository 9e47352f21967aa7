"""One task's split in one vocabulary: its token files, its surveys, and the checks of what they lose."""

import functools
from collections.abc import Sequence
from typing import Literal

import numpy as np

from t5x_te import __version__
from t5x_te.data.batches import TaskData
from t5x_te.data.cache import cached_tokens, open_cache
from t5x_te.data.index import Index, PairIndex, TextIndex, TokenIndex
from t5x_te.data.packing import FEATURES
from t5x_te.data.reservoir import Sample, draw_sample
from t5x_te.data.round_trip import RoundTrip
from t5x_te.data.split import MOST_LOST_SHARE, Split
from t5x_te.data.token_files import SourceTokens
from t5x_te.data.tokenising import TokenisingJob
from t5x_te.data.vocabulary import Vocabulary
from t5x_te.errors import UserError
from t5x_te.tasks import holding_out
from t5x_te.tasks.data_checks import DataChecks, Tolerance
from t5x_te.tasks.encoder import TaskEncoder, encoded_sizes
from t5x_te.tasks.evaluation_data import EvaluationData
from t5x_te.tasks.reading import TaskReader
from t5x_te.tasks.squad import Squad
from t5x_te.tasks.survey import Survey
from t5x_te.tasks.synthetic import Synthetic, SyntheticIndex
from t5x_te.tasks.task import FileTask
from t5x_te.tasks.text_to_text import TextToText

_MIB = 1 << 20

# What the examples are for: to train on, to store for training at any lengths, for a held-out loss, or to predict from.
Use = Literal["training", "storage", "loss", "prediction"]
_CUT_FEATURES = {"training": FEATURES, "storage": (), "loss": FEATURES, "prediction": ("inputs",)}


class TaskTokens:
    def __init__(self, reader: TaskReader, vocabulary: Vocabulary) -> None:
        self._reader = reader
        self._settings = reader.settings
        self._task = reader.settings.only_task
        self._vocabulary = vocabulary
        self._surveys: dict[bool, Survey] = {}
        self._checks = self._make_checks()
        self.encoder = TaskEncoder(self._task, vocabulary, self._settings.lengths, self._checks)

    def for_training(self, weight: float) -> TaskData:
        is_indexed = isinstance(self._task, FileTask | Synthetic)
        return TaskData(self._training_records, self.encoder, weight, (lambda: self.index) if is_indexed else None)

    def for_evaluation(self) -> EvaluationData:
        # Reading a seqio task may have no end, so it gives its first examples, as in T5X.
        is_sampled = isinstance(self._task, FileTask) and not self._settings.earlier_rules
        return EvaluationData(self._reader.records(), self.encoder, self._settings.seed or 0, is_sampled)

    @functools.cached_property
    def index(self) -> Index:
        """Tokenises the files unless that has been done. Every process of a job asks for it."""
        if isinstance(self._task, Synthetic):
            return SyntheticIndex(self._settings.split, self._task.num_examples, self.encoder)
        if prepared := self._reader.prepared:
            prepared.require_intact(open_cache(self._settings.cache_dir))
            return self._prepared_index()
        job = self.job()
        sources = cached_tokens(job)
        job.report(sources)
        return self._index_of(sources)

    def job(self) -> TokenisingJob:
        task = self._task
        settings = self._settings
        shared_files = self._reader.shared_files
        assert isinstance(task, FileTask)
        key = (
            __version__,  # A release may read files differently.
            None if task.runs_user_code else task.recipe(),
            task.read_options,
            self._vocabulary.cache_key,
            None if self.encoder.text_length else task.longest_text(settings.lengths),  # Running text is stored whole.
            (settings.validation_fraction, settings.held_out, settings.earlier_rules),
            shared_files and shared_files.recipe,
        )
        cache = open_cache(settings.cache_dir)
        records = self._reader.records(training=True)
        return TokenisingJob(records, self.encoder, repr(key), task.runs_user_code, cache, settings.workers)

    def survey(self, thorough: bool) -> Survey:
        if thorough not in self._surveys:
            if self._reader.prepared:
                survey = Survey.of_index(self._prepared_index(), self.encoder)
            elif thorough:
                survey = Survey.take(self._reader.records(), self.encoder, read=64 * _MIB, tokenise=16 * _MIB)
            else:
                survey = Survey.take(self._reader.records(), self.encoder, read=8 * _MIB, tokenise=_MIB)
            self._surveys[thorough] = survey
        return self._surveys[thorough]

    def check(self, use: Use, thorough: bool = False) -> None:
        """As `Dataset.check`."""
        survey = self.survey(thorough)
        if self._reader.prepared:
            self._check_index(self._prepared_index())
            return
        is_trained_on = use in ("training", "storage")
        counts = survey.round_trip
        encoded = survey.encoded
        if isinstance(self._task, FileTask) and not survey.is_whole:
            # Training waits for all of the tokens, unless there is reason to think that they would be made in vain.
            looks_unreadable = counts.unreadable > MOST_LOST_SHARE * counts.examples
            if not looks_unreadable and (is_trained_on or self._task.fills_sequences):
                return
            encoded = self.encoder.whole(self._sample.shuffled, np.random.default_rng(0))
            counts = self.encoder.round_trip(self._sample.shuffled, encoded)
            if is_trained_on:
                self._checks.check_text(counts)
                return
        self._checks.check_text(counts, is_trained_on)
        sizes = encoded_sizes(encoded, by_segment=use == "prediction")
        self._checks.check_lengths([sizes], _CUT_FEATURES[use], is_trained_on)

    def check_whole(self) -> None:
        """Judges every example that is to be trained on. Every process of a job calls it."""
        self._check_index(self.index)

    def check_stored_text(self, sources: Sequence[SourceTokens]) -> None:
        """Stops if too much of the text has been lost in these tokens, which are to be trained on."""
        counts = RoundTrip()
        for source in sources:
            counts.add(source.round_trip)
        if not counts.examples:  # An earlier release prepared them.
            counts = Survey.of_index(self._index_of(sources), self.encoder).round_trip
        self._checks.check_text(counts, training=True)

    def require_absent_from(self, indices: Sequence[Index]) -> None:
        """Stops if too many of these examples are in the training data's `indices`."""
        kind = TextIndex if self._task.fills_sequences else PairIndex
        token_files = [file for index in indices if isinstance(index, kind) for file in index.files]
        if token_files:
            items = self._sample.in_file_order
            ids, _ = self.encoder.ids(items)
            may_set_aside = not (self._settings.validation_fraction or self._reader.folder)
            holding_out.require_not_trained_on(self._checks.name, items, ids, token_files, may_set_aside)

    def _make_checks(self) -> DataChecks:
        settings = self._settings
        tolerance = Tolerance.SMALL
        if settings.strict and not settings.resumed:
            tolerance = Tolerance.NONE
        elif settings.allow_data_loss or settings.resumed or not isinstance(self._task, FileTask):
            tolerance = Tolerance.ANY  # A seqio task tokenises and cuts as its author meant it to.
        return DataChecks(
            name=f"{self._task.name} ({settings.label})",
            vocabulary=self._vocabulary,
            lengths=settings.lengths,
            auto_lengths=settings.auto_lengths,
            tolerance=tolerance,
            added_tokens=settings.added_tokens,
            has_labels=isinstance(self._task, TextToText) and bool(self._task.labels),
            notices=self._reader.notices,
            fields=self._task.fields,
        )

    def _check_index(self, index: Index) -> None:
        if not isinstance(index, TokenIndex):
            return
        if self._reader.prepared:
            self._require_all_questions(index.sources)
        self.check_stored_text(index.sources)
        if isinstance(index, PairIndex):
            self._checks.check_lengths(index.sizes_by_file(), FEATURES, training=True)

    def _require_all_questions(self, sources: Sequence[SourceTokens]) -> None:
        settings = self._settings
        left_out = sum(source.counts.unlabelled for source in sources)
        if left_out and isinstance(self._task, Squad) and not (settings.resumed or settings.allow_data_loss):
            raise UserError(
                f"An earlier release prepared {settings.source_name} without its {left_out:,} unanswerable "
                "question(s). Run `prepare` with a new --output. To accept the loss instead, set "
                "ALLOW_DATA_LOSS = True."
            )

    @functools.cached_property
    def _sample(self) -> Sample:
        """What the checks of a large split look at."""
        return draw_sample(self._reader.records(), seed=0, wanted=2 * _MIB, weight_of=lambda item: item.size + 64)

    @functools.cached_property
    def _training_records(self) -> Split:
        return self._reader.records(training=True)

    def _prepared_index(self) -> Index:
        prepared = self._reader.prepared
        assert prepared
        assert isinstance(self._task, FileTask)
        prepared.require_made_with(self._vocabulary, self._task.recipe())
        index = self._index_of(prepared.sources)
        if not index.count:
            raise UserError(f"{prepared.folder} holds no example. Check the data that it was prepared from.")
        return index

    def _index_of(self, sources: Sequence[SourceTokens]) -> Index:
        return TextIndex(sources, self.encoder) if self.encoder.text_length else PairIndex(sources)
