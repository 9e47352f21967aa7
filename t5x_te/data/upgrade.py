"""What earlier releases stored about data, in today's form: positions of formats 1 and 2, and manifests of format 1."""

import dataclasses
import hashlib
import heapq
import itertools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypedDict

import numpy as np

from t5x_te.data.fingerprint import short_digest
from t5x_te.data.hub import HubFile
from t5x_te.data.index import Index, TokenIndex, segment_starts
from t5x_te.data.readers import DataFile
from t5x_te.data.records import RecordSource
from t5x_te.data.sampler import IndexSampler, Sampler, State
from t5x_te.data.split import RecordCounts, RecordRange, Split
from t5x_te.data.tensorflow_sources import SeqioShard
from t5x_te.data.token_files import Column, ids_digest
from t5x_te.data.tokenising import joined_tables
from t5x_te.schema import require_schema

Json = Mapping[str, Any]

_MOST_TOKENS_COMPARED = 1 << 28


class _FirstRecipe(TypedDict):
    source: dict[str, Any]
    vocabulary: list[str]


class _FirstManifest(TypedDict):
    recipe: _FirstRecipe
    files: list[list[Any]]
    next: Any


def upgrade_manifest(saved: Json, path: Path) -> Json:
    """Format 1 had one list of token files for a whole shard."""
    if saved["format"] > 1:
        return saved
    require_schema(str(path), saved, _FirstManifest)
    recipe = saved["recipe"]
    digest, vocabulary_name = recipe["vocabulary"]
    fields = ("name", "entries", "tokens", "digest", "stamp")
    tokens = {
        "key": "",
        "files": [dict(zip(fields, [*file, ""], strict=True)) for file in saved["files"]],
        "chunk_tokens": "",
        "counts": dataclasses.asdict(RecordCounts()),
        "is_complete": True,
    }
    return {
        **saved,
        "recipe": recipe | {"source": recipe["source"].get("fingerprint"), "vocabulary": digest},
        "origin": recipe["source"] | {"name": saved.get("source_name", ""), "vocabulary": vocabulary_name},
        "sources": [tokens] if saved["next"] is None else None,
    }


def upgrade_positions(
    positions: Sequence[Json], splits: Sequence[Split], samplers: Sequence[Sampler]
) -> Sequence[Json]:
    """Indexed tasks keep their place exactly. A streamed one goes on with the records that it had not reached."""
    first = positions[0]
    if first["format"] > 2:
        return positions
    tasks, lengths, pack, *_ = first["layout"]
    current = {split.task: (split, sampler) for split, sampler in zip(splits, samplers, strict=True)}
    states = []
    digests = [None] * len(tasks)
    for task, (name, _) in enumerate(tasks):
        saved = [position["streams"][task] for position in positions]
        if "places" not in saved[0]:
            states.append(min(saved, key=lambda state: state["taken"]))
            if name in current and not _has_digest(current[name][1], first["data"][name]):
                digests[task] = first["data"][name]
        elif name in current:
            states.append(_state_of_stream(positions, saved, *current[name]))
        else:
            states.append({})
    was_streamed = any("places" in state for state in first["streams"])
    upgraded = {
        "shard": first["share"],
        "order": first["order"],
        "layout": {"tasks": tasks, "lengths": lengths, "pack": pack, "window_size": None},
        "digests": digests,
        "states": states,
        "group": max(position["group"] for position in positions),
        "sequence": None if was_streamed else first["row"],
    }
    return [upgraded]


def _has_digest(sampler: Sampler, saved_digest: str) -> bool:
    """Whether the tokens are those of format 2's digest, for which each segment was one file across its sources.

    Too many to compare are taken to be the same, as a run must not lose its place in them for nothing.
    """
    if sampler.digest == saved_digest:
        return True
    index = sampler.index if isinstance(sampler, IndexSampler) else None
    if not isinstance(index, TokenIndex) or not sum(index.chunk_tokens):
        return False
    if sum(index.chunk_tokens) > _MOST_TOKENS_COMPARED:
        return True
    columns = joined_tables([file.map() for file in index.files]).columns.values()
    tokens_before_entry = sum(column.offsets for column in columns)
    first_entries = np.searchsorted(tokens_before_entry, segment_starts(index.chunk_tokens))
    digests = []
    for start, stop in itertools.pairwise(first_entries):
        pieces = [(column.ids, column.offsets[start : stop + 1]) for column in columns]
        digests.append(ids_digest(Column(ids[ends[0] : ends[-1]], ends - ends[0]) for ids, ends in pieces))
    return short_digest("".join(digests)) == saved_digest


def _state_of_stream(positions: Sequence[Json], saved: Sequence[State], split: Split, sampler: Sampler) -> State:
    """A state with only an "epoch", which no sampler accepts, if the stream read other files."""
    # A place is: lane, low, high, records seen, epoch, file within the lane, (record, line, offset), done.
    places = [place for state in saved for place in state["places"]]
    sizes = _sizes_of_streamed_files(positions, split)
    if sizes is None:
        return {"epoch": max(place[4] for place in places)}
    epoch = min(place[4] for place in places)
    seed, shuffle = positions[0]["order"]
    lanes = _lanes(sizes, saved[0]["lanes"])
    unread: dict[int, int] = {}
    for lane, _, _, _, lane_epoch, reached, (record, _, _), _ in places:
        if lane_epoch > epoch:
            continue
        files = lanes[lane]
        if shuffle and len(files) > 1:
            files = [files[index] for index in np.random.default_rng([seed, epoch, lane]).permutation(len(files))]
        unread[files[reached]] = min(record, unread.get(files[reached], record))
        unread |= dict.fromkeys(files[reached + 1 :], 0)
    if isinstance(sampler, IndexSampler):
        return _remainder_state(sampler.index, epoch, unread)
    return {"shards": len(sizes), "epoch": epoch, "unread": list(unread.items())}


def _sizes_of_streamed_files(positions: Sequence[Json], split: Split) -> list[int] | None:
    """The sizes by which the stream dealt its files into lanes. None unless they are this split's, unchanged."""
    if not split.sources or positions[0]["data"][split.task] != sampled_fingerprint(split):
        return None
    files = next((p["files"][split.task] for p in positions if split.task in p.get("files", ())), None)
    return [source.size for source in split.sources] if files is None else files["sizes"]


def _lanes(sizes: Sequence[int], count: int) -> list[list[int]]:
    """The files of each lane: the largest file left always went to the lane that had the least."""
    lanes: list[list[int]] = [[] for _ in range(count)]
    loads = [(0, lane) for lane in range(count)]
    for file in sorted(range(len(sizes)), key=lambda file: -sizes[file]):
        load, lane = heapq.heappop(loads)
        lanes[lane].append(file)
        heapq.heappush(loads, (load + max(sizes[file], 1), lane))
    return [sorted(lane) for lane in lanes]


def _remainder_state(index: Index, epoch: int, unread: Mapping[int, int]) -> State:
    ranges: list[list[int]] = []
    for examples in filter(None, (index.examples_from(source, unread[source]) for source in sorted(unread))):
        if ranges and examples.start <= ranges[-1][1]:
            ranges[-1][1] = examples.stop
        else:
            ranges.append([examples.start, examples.stop])
    taken = (epoch + 1) * index.count - sum(stop - start for start, stop in ranges)
    return {"taken": taken, "count": index.count, "remainder": {"epoch": epoch, "ranges": ranges}}


def sampled_fingerprint(split: Split) -> str:
    """The name that both formats gave a split: by all its bytes up to 64 MiB, else by sizes and some files' ends."""
    is_small = sum(source.size for source in split.sources) <= 64 << 20
    stride = -(-len(split.sources) // 32)
    marks = []
    for index, source in enumerate(split.sources):
        sampled_bytes = 1 << 18 if index % stride == 0 else 0
        marks.append(_sampled_mark(source, 64 << 20 if is_small else sampled_bytes))
    return short_digest("".join(marks))


def _sampled_mark(source: RecordSource, sampled_bytes: int) -> str:
    if isinstance(source, RecordRange):
        return f"{_sampled_mark(source.whole, sampled_bytes)}:{source.span}"
    if isinstance(source, HubFile):
        return f"{source.file}:{source.size}"
    if isinstance(source, SeqioShard):
        return source.fingerprint(Path())
    if not isinstance(source, DataFile):
        return f"{source.name}:{source.size}"
    with source.path.open("rb") as file:
        digest = hashlib.sha256(file.read(sampled_bytes // 2))
        file.seek(max(source.size - sampled_bytes // 2, file.tell()))
        digest.update(file.read())
    return f"{source.size}:{digest.hexdigest()}"
