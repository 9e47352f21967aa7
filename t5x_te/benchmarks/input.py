"""Tokenising and batching, beside bare SentencePiece and seqio, and as one process of a large job."""

import argparse
import dataclasses
import functools
import gc
import gzip
import importlib.util
import itertools
import json
import math
import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from t5x_te.benchmarks import harness
from t5x_te.benchmarks.harness import Figure, Report, Timing
from t5x_te.data.batches import Batches, BatchSettings, TaskData
from t5x_te.data.cache import cached_tokens
from t5x_te.data.index import Index, PairIndex, TextIndex
from t5x_te.data.prepared import PreparedFolder, write_shard
from t5x_te.data.sampler import Order
from t5x_te.data.split import Scan
from t5x_te.data.token_files import SourceTokens, TokenFile
from t5x_te.data.tokenising import FILE_TOKENS, available_cores, joined_tables
from t5x_te.data.tokenizer import vocabulary_from_name
from t5x_te.data.vocabulary import SentencePieceVocabulary, Vocabulary
from t5x_te.errors import require_count, require_number
from t5x_te.tasks import Mnli, SpanCorruption
from t5x_te.tasks.dataset import Dataset
from t5x_te.tasks.span_corruption import Noise

LENGTHS = {"inputs": 512, "targets": 114}
BATCH_SIZE = 64
_MNLI_LENGTHS = {"inputs": 512, "targets": 48}
_COLD_SEQUENCES = 512

_BARE = "bare SentencePiece"
_FIRST_EPOCH = "tokenising and one epoch"
_PREPARE = "prepare, with one worker"
_PREPARED = "one epoch, prepared"
_SEQIO = "seqio"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--data", help="text as for DATA_PATH (default: random words from the vocabulary)")
    parser.add_argument("--mnli", metavar="DATA", help="also time packed batches of this MNLI data")
    parser.add_argument("--vocabulary", default="google-t5/t5-small", help="a SentencePiece file or hub name")
    parser.add_argument("--megabytes", type=float, default=24, help="of text; shorter data is repeated")
    parser.add_argument("--restart_megabytes", type=float, default=1000, help="of text, for the second start")
    parser.add_argument("--mnli_examples", type=int, default=8_000_000, help="to which MNLI is repeated")
    parser.add_argument("--sequences", type=int, default=8192, help="that one process of a large job takes")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--no_seqio", action="store_true", help="leave out the peer")


def run(args: argparse.Namespace) -> Report:
    require_number("--megabytes", args.megabytes, minimum=0.2)
    require_number("--restart_megabytes", args.restart_megabytes, minimum=0.2)
    for flag in ("mnli_examples", "sequences", "repeats"):
        require_count(f"--{flag}", getattr(args, flag))
    vocabulary = _loaded(args.vocabulary)
    documents = _documents(args.data, vocabulary, int(args.megabytes * 1e6))
    tokens = _tokenise(vocabulary, documents)
    batches = max(tokens // Noise().text_length(LENGTHS["inputs"]) // BATCH_SIZE, 1)
    with_seqio = not args.no_seqio and importlib.util.find_spec("seqio") is not None
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        corpora = _write_corpora(folder, documents)
        apart = functools.partial(harness.in_new_process, vocabulary=args.vocabulary)
        once, tenfold = (
            apart(prepare, path=str(corpus), output=f"{corpus}.tokens", workers=available_cores())
            | apart(read_cold, path=f"{corpus}.tokens")
            | apart(resume, path=f"{corpus}.tokens", batches=batches * times)
            for corpus, times in zip(corpora, (1, 10), strict=True)
        )
        timings = _time_one_process(args, folder, corpora[0], documents, batches)
        large_jobs = _time_large_jobs(args, folder, Path(f"{corpora[1]}.tokens"))
        restart = _time_second_start(args, folder, documents)
        if with_seqio:  # Last, as `prepare` must not fork a process in which TensorFlow runs.
            from t5x_te.benchmarks.input_seqio import seqio_reader

            peer = seqio_reader(folder, documents, vocabulary, LENGTHS, BATCH_SIZE, batches)
            timings |= harness.alternate({_SEQIO: peer}, args.repeats, warm_up=0, clock=harness.cpu_seconds)

    figures = _figures({name: timing.median for name, timing in timings.items()}, tokens, once, tenfold)
    figures += [Figure(job.name, args.sequences / job.median, "own sequences a CPU-second") for job in large_jobs]
    figures.append(Figure(restart.name, restart.median, "s"))
    notes = [
        "Bare SentencePiece is given the text in memory, and returns arrays: its fastest form.",
        "A resume is timed by the clock, in a new process after its imports, with the files in the page cache.",
        "The memory of training on a prepared corpus leaves out the mapped files, which the system can reclaim.",
        "A process of a large job takes 32 sequences of each batch of MNLI, and 8 of the corpus. The larger MNLI is "
        "the same examples stored again and again; the corpus lists its token files 100 times.",
        "The second start is a whole process, by the clock. Its text is copies of one file, each hashed and opened.",
    ]
    if not with_seqio:
        notes.append("seqio was left out." if args.no_seqio else "seqio is not installed.")
    return Report(
        f"{batches} batches of {BATCH_SIZE} x {LENGTHS['inputs']}/{LENGTHS['targets']} from {args.megabytes:g} MB of "
        f"gzipped text ({args.data or 'random words'}), in CPU-seconds, start-up included",
        [*timings.values(), *large_jobs, restart],
        figures,
        notes,
        {"tokens": tokens, "cores": available_cores(), "once": once, "at_ten_times": tenfold},
    )


def _figures(seconds: dict[str, float], tokens: int, once: dict[str, float], tenfold: dict[str, float]) -> list[Figure]:
    figures = [
        Figure("prepare, tokens a CPU-second", tokens / seconds[_PREPARE] / 1e6, "million"),
        Figure("prepare, share of bare SentencePiece's rate", 100 * seconds[_BARE] / seconds[_PREPARE], "%"),
        Figure("prepared, tokens a CPU-second", tokens / seconds[_PREPARED] / 1e6, "million"),
        Figure("first batch after a resume at 99%", once["resume_seconds"], "s"),
        Figure("the same at ten times the data", tenfold["resume_seconds"], "s"),
        Figure("memory at ten times the data, prepare", tenfold["prepare_peak_bytes"] / once["prepare_peak_bytes"]),
        Figure("memory at ten times the data, prepared", tenfold["prepared_own_bytes"] / once["prepared_own_bytes"]),
    ]
    if tenfold["cold_bytes_read"]:  # Only Linux counts them, and only on a disk.
        figures.append(Figure("bytes read cold, over bytes used", tenfold["cold_bytes_read"] / tenfold["bytes_used"]))
    if _SEQIO in seconds:
        figures.append(Figure("tokenising and one epoch, against seqio", seconds[_SEQIO] / seconds[_FIRST_EPOCH]))
    return figures


def _time_one_process(
    args: argparse.Namespace, folder: Path, corpus: Path, documents: list[str], batches: int
) -> dict[str, Timing]:
    vocabulary = _loaded(args.vocabulary)
    new_folders = (f"{folder}/{number}" for number in itertools.count())
    contenders: dict[str, Callable[[], object]] = {
        _BARE: lambda: _tokenise(vocabulary, documents),
        _FIRST_EPOCH: lambda: _take(_dataset(corpus, next(new_folders)), vocabulary, batches),
        _PREPARE: lambda: prepare(str(corpus), args.vocabulary, next(new_folders), workers=1),
        _PREPARED: lambda: _take(_dataset(f"{corpus}.tokens"), vocabulary, batches),
    }
    if not Path(args.vocabulary).is_file():
        own = functools.partial(vocabulary_from_name, args.vocabulary)
        contenders["bare, the model's own tokenizer"] = lambda: _tokenise(own(), documents)
    return harness.alternate(contenders, args.repeats, warm_up=0, clock=harness.cpu_seconds)


def _time_large_jobs(args: argparse.Namespace, folder: Path, prepared: Path) -> list[Timing]:
    vocabulary = _loaded(args.vocabulary)

    def one_process(data: Dataset, index: Index, processes: int, size: int) -> Callable[[], object]:
        task = TaskData(data.records(training=True), data.tokens(vocabulary).encoder, 1.0, lambda: index)
        shard = (processes // 2, processes)
        lengths = data.sequence_lengths()
        settings = BatchSettings([task], lengths, processes * size, True, Order(0, True, 0), shard, data.prefetch)

        def take() -> None:
            with Batches(settings) as batches:
                for _ in range(math.ceil(args.sequences / size)):
                    next(batches)

        return take

    corpus = _dataset(prepared)
    text = TextIndex(PreparedFolder.open(prepared).sources * 100, corpus.tokens(vocabulary).encoder)
    contenders = {f"corpus of {text.count:,} examples, as one of 512": one_process(corpus, text, 512, 8)}
    if args.mnli:
        mnli = Dataset(Mnli(args.mnli), "train", _MNLI_LENGTHS, cache_dir=str(folder))
        sources = cached_tokens(mnli.tokens(vocabulary).job())
        small = PairIndex(sources)
        contenders["packed MNLI, alone"] = one_process(mnli, small, 1, 32)
        for index in (small, PairIndex(_repeated(sources, args.mnli_examples, folder))):
            contenders[f"packed MNLI of {index.count:,} examples, as one of 64"] = one_process(mnli, index, 64, 32)
    return list(harness.alternate(contenders, args.repeats, warm_up=0, clock=harness.cpu_seconds).values())


def _repeated(sources: list[SourceTokens], examples: int, folder: Path) -> list[SourceTokens]:
    """At least this many examples in token files of the usual size, which would take long to tokenise."""
    file = sources[0].files[0]
    copies = min(math.ceil(FILE_TOKENS / file.tokens), math.ceil(examples / file.entries))
    table = joined_tables([file.map()] * copies)
    paths = (folder / f"repeated-{number}.arrow" for number in range(math.ceil(examples / len(table.records))))
    return [SourceTokens("", [TokenFile.write(path, table) for path in paths])]


def _time_second_start(args: argparse.Namespace, folder: Path, documents: list[str]) -> Timing:
    lines = _as_json_lines(documents)
    (folder / "large").mkdir()
    for number in range(math.ceil(args.restart_megabytes / args.megabytes)):
        path = folder / f"large/train-{number}.jsonl"
        path.write_bytes(lines)
        os.utime(path, (0, 0))  # The hash of a file that has only just been written is not kept.
    name = f"second start on {args.restart_megabytes:,g} MB of text, to the first batch"
    arguments = {"path": str(folder / "large"), "vocabulary": args.vocabulary}
    return harness.alternate({name: lambda: harness.in_new_process(start, None, **arguments)}, args.repeats)[name]


def start(path: str, vocabulary: str) -> None:
    """What `train` does with its data until it has a batch."""
    data = _dataset(path)
    data.check(_loaded(vocabulary), "training")
    data.tokenise(_loaded(vocabulary))
    _take(data, _loaded(vocabulary), 1)


def prepare(path: str, vocabulary: str, output: str, workers: int) -> dict[str, int]:
    job = _dataset(path).tokens(_loaded(vocabulary)).job()
    job = dataclasses.replace(job, workers=workers, use_processes=True)
    Path(output).mkdir()
    write_shard(Path(output), job, path, SpanCorruption(path).recipe(), {}, (0, 1))
    return {"prepare_peak_bytes": harness.peak_bytes()}


def read_cold(path: str, vocabulary: str) -> dict[str, int]:
    """The bytes that come from the disk for some batches whose files are not in the page cache, and those needed."""
    data = dataclasses.replace(_dataset(path), prefetch=0)
    _take(dataclasses.replace(data), _loaded(vocabulary), 1)  # Loads the libraries.
    gc.collect()  # A mapped file would stay in the page cache.
    for file in PreparedFolder.open(Path(path)).files if hasattr(os, "posix_fadvise") else ():
        with file.path.open("rb") as opened:
            os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    before = _own_counter("io", "read_bytes")
    _take(data, _loaded(vocabulary), _COLD_SEQUENCES // BATCH_SIZE)
    used = _COLD_SEQUENCES * Noise().text_length(LENGTHS["inputs"]) * (2 if _loaded(vocabulary).size <= 1 << 16 else 4)
    return {"cold_bytes_read": _own_counter("io", "read_bytes") - before, "bytes_used": used}


def resume(path: str, vocabulary: str, batches: int) -> dict[str, float]:
    """Reads 99% of an epoch, and then goes on from there with nothing kept but the position."""
    positions = [_take(_dataset(path), _loaded(vocabulary), batches * 99 // 100)]
    started = time.perf_counter()
    _take(_dataset(path), _loaded(vocabulary), 1, positions)
    seconds = time.perf_counter() - started
    unmapped_bytes = _own_counter("status", "RssAnon") << 10
    return {"resume_seconds": seconds, "prepared_own_bytes": unmapped_bytes or harness.peak_bytes()}


def _own_counter(file: str, name: str) -> int:
    """One of Linux's figures on this process; 0 elsewhere."""
    path = Path("/proc/self", file)
    return int(path.read_text().split(f"{name}:")[1].split()[0]) if path.exists() else 0


def _take(data: Dataset, vocabulary: Vocabulary, count: int, positions: Any = None) -> dict[str, Any]:
    """Returns the position after `count` batches."""
    with data.train_batches(vocabulary, seed=0) as batches:
        batches.seek(positions)
        for _ in range(count):
            next(batches)
        return batches.position()


_loaded = functools.cache(SentencePieceVocabulary)


def _dataset(path: str | Path, cache_dir: str | None = None) -> Dataset:
    """With its cache in the benchmark's own folder."""
    return Dataset(SpanCorruption(path), "train", LENGTHS, BATCH_SIZE, cache_dir=cache_dir or str(Path(path).parent))


def _tokenise(vocabulary: Vocabulary, documents: list[str]) -> int:
    return sum(
        len(ids) for at in range(0, len(documents), 64) for ids in vocabulary.encode_all(documents[at : at + 64])
    )


def _documents(data: str | None, vocabulary: SentencePieceVocabulary, size: int) -> list[str]:
    """Each on one line, so that every contender can be given the very same text."""
    source = _read_text(data, size) if data else _random_text(vocabulary)
    documents: list[str] = []
    while size > 0:
        documents.append(source[len(documents) % len(source)][:size])
        size -= len(documents[-1])
    return documents


def _read_text(data: str, size: int) -> list[str]:
    documents = []
    for item in itertools.chain.from_iterable(Scan(Dataset(SpanCorruption(data)).records()).chunks()):
        documents.append(" ".join(item.inputs.split()))
        size -= item.size
        if size <= 0:
            break
    return documents


def _random_text(vocabulary: SentencePieceVocabulary) -> list[str]:
    """The vocabulary lists its pieces by frequency, so Zipf's law over the ids gives words of the usual lengths."""
    ids = np.arange(3, vocabulary.size - vocabulary.num_sentinels)
    odds = 1 / np.arange(1, len(ids) + 1)
    drawn = np.random.default_rng(0).choice(ids, (2000, 600), p=odds / odds.sum())
    return [vocabulary.decode(row) for row in drawn]


def _as_json_lines(documents: list[str]) -> bytes:
    return "".join(json.dumps({"text": document}) + "\n" for document in documents).encode()


def _write_corpora(folder: Path, documents: list[str]) -> tuple[Path, Path]:
    packed = gzip.compress(_as_json_lines(documents), compresslevel=4)
    corpus = folder / "once.jsonl.gz"
    tenfold = folder / "tenfold.jsonl.gz"
    corpus.write_bytes(packed)
    with open(tenfold, "wb") as file:
        file.writelines([packed] * 10)
    return corpus, tenfold
