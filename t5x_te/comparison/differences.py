"""Says in plain words how a run differs from the published ones."""

import dataclasses
import math
from collections.abc import Mapping
from pathlib import PurePath

from t5x_te.comparison.corpus import training_corpus
from t5x_te.comparison.published import PublishedRow, gpu_family, published_rows, published_table
from t5x_te.comparison.run_folder import RunFolder
from t5x_te.model.architecture import T5_1_1, Architecture


def nearest_size(architecture: Architecture) -> str | None:
    """The published size with between half and twice as many weights in its layers, if there is one."""
    sizes = {row.size for row in published_rows()}
    distance, size = min((abs(math.log2(_weights(architecture) / _weights(T5_1_1[size]))), size) for size in sizes)
    return size if distance <= 1 else None


def model_name(architecture: Architecture) -> str:
    """Such as "T5 1.1 large", or "T5 1.0, width 512, 6+6 layers"."""
    if size := _t5_1_1_size(architecture):
        return f"T5 1.1 {size}"
    family = "T5 1.0" if _is_t5_1_0(architecture) else "T5"
    layers = f"{architecture.num_encoder_layers}+{architecture.num_decoder_layers}"
    return f"{family}, width {architecture.emb_dim}, {layers} layers"


def speed_differences(run: RunFolder, row: PublishedRow | None) -> list[str]:
    """What makes the run's throughput not comparable with the row's."""
    reasons = _other_architecture(run)
    gpu = gpu_family(run.device_kind)
    if gpu is None or (row and row.gpu != gpu):
        reasons.append(f"other hardware ({run.device_kind})")
    lengths, published = run.section("lengths"), published_table().lengths
    if lengths != published:
        reasons.append(f"other lengths ({_lengths_text(lengths)}, not {_lengths_text(published)})")
    if run.trains_a_part:
        reasons.append("frozen weights")
    if run.other_loss:
        reasons.append(f"other loss ({run.other_loss})")
    return reasons + (["emulated"] if run.emulated else [])


def speed_notes(run: RunFolder, row: PublishedRow) -> list[str]:
    """Differences that are a fair way to be faster or slower, but that the reader should know."""
    notes = []
    if run.device_count != row.num_gpus:
        notes.append(f"{run.device_count} GPU{'s' * (run.device_count > 1)}, not {row.num_gpus}")
    batch = run.record.get("batch_size", 0) * run.section("mesh").get("model", 1) / run.device_count
    if batch != row.batch_per_gpu:
        notes.append(f"batch {batch:g} per GPU, not {row.batch_per_gpu}")
    if run.fp8 != row.fp8 or run.record.get("dtype") != "bfloat16":
        notes.append(f"{run.record.get('dtype')}, {run.backend_label}")
    if is_synthetic(run):
        notes.append("synthetic data")
    return notes


def score_differences(run: RunFolder, row: PublishedRow | None, benchmark: str, step: int, count: int) -> list[str]:
    """What makes a score at `step` on `count` examples not comparable with the row's.

    Args:
      benchmark: A key of `PublishedTable.validation_examples`, or any other name if nothing is published for it.
    """
    reasons = _other_architecture(run)
    if not reasons and "flan" in (run.origin or "").lower():
        reasons.append("other model (Flan)")
    if loss := next((ancestor.other_loss for ancestor in run.lineage if ancestor.other_loss), None):
        reasons.append(f"other loss ({loss})")
    if data := [*_other_pretraining(run), *_other_examples(run, benchmark, count)]:
        reasons.append(f"other data ({', '.join(data)})")
    if row:
        reasons += _less_training(run, row, step)
    return reasons + (["emulated"] if any(ancestor.emulated for ancestor in run.lineage) else [])


def score_notes(run: RunFolder) -> list[str]:
    """What the reader should know of a score's pre-training, although it leaves the score comparable."""
    note = training_corpus(run.lineage[-1]).note if run.origin is None else None
    return [note] if note else []


def is_synthetic(run: RunFolder) -> bool:
    return run.record.get("task") == "synthetic"


def _other_architecture(run: RunFolder) -> list[str]:
    if _t5_1_1_size(run.architecture) in {row.size for row in published_rows()}:
        return []
    return [f"other model ({model_name(run.architecture)})"]


def _other_pretraining(run: RunFolder) -> list[str]:
    """A checkpoint's name says nothing: the scripts call their folder large_pile whatever they are given to read."""
    if run.origin is not None:
        return [f"{PurePath(run.origin).name} is not known to be pre-trained on the Pile"]
    difference = training_corpus(run.lineage[-1]).difference
    return [difference] if difference else []


def _other_examples(run: RunFolder, benchmark: str, count: int) -> list[str]:
    split = str(run.record.get("split") or "validation")
    expected = published_table().validation_examples.get(benchmark, count)
    if not split.startswith(("val", "dev")):
        return [f"scored on the split {split}"]
    if count == expected:
        return []
    return [f"{count:,} examples, not {expected:,}" if count else "an unknown number of examples"]


def _less_training(run: RunFolder, row: PublishedRow, step: int) -> list[str]:
    """Under half of what was published. Packed recipes keep the examples a step, so fine-tuning goes by steps."""
    finetuning = next((ancestor for ancestor in run.lineage if ancestor.is_training), None)
    if finetuning is None:
        return []
    table, start = published_table(), finetuning.starting_step
    phases = {"fine-tuning": (step - start, table.finetuning_steps[row.size])}
    if run.origin is None:  # Otherwise the count may have begun anew: Hugging Face weights are at step 0.
        phases = {"pre-training": (start, table.pretraining_steps), **phases}
    short = [
        f"{ours:,} steps of {name}, not {theirs:,}" for name, (ours, theirs) in phases.items() if ours < theirs / 2
    ]
    # The scripts' batch follows the number of GPUs, so the published steps can hold far less text.
    batch = run.lineage[-1].record.get("batch_size", row.global_batch)
    published = table.pretraining_steps * row.global_batch
    if run.origin is None and start >= table.pretraining_steps / 2 and start * batch < published / 2:
        short.insert(0, f"{start:,} steps of pre-training at batch {batch:,}, not {row.global_batch:,}")
    return [f"less training ({', and '.join(short)})"] if short else []


def _t5_1_1_size(architecture: Architecture) -> str | None:
    # Scaling the logits is the same model with other query kernels, and the published runs have it on.
    plain = dataclasses.replace(architecture, scale_attn_logits=False)
    return next((size for size, public in T5_1_1.items() if public == plain), None)


def _is_t5_1_0(architecture: Architecture) -> bool:
    return architecture.mlp_activations == ("relu",) and architecture.logits_via_embedding


def _weights(architecture: Architecture) -> int:
    encoder, decoder = architecture.num_encoder_layers, architecture.num_decoder_layers
    attention = 4 * architecture.joined_kv * (encoder + 2 * decoder)
    mlp = (len(architecture.mlp_activations) + 1) * architecture.mlp_dim * (encoder + decoder)
    return architecture.emb_dim * (attention + mlp)


def _lengths_text(lengths: Mapping[str, int]) -> str:
    return f"{lengths.get('inputs')}/{lengths.get('targets')}"
