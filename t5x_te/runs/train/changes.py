"""How a run's settings differ from those of the attempts before it in its folder."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from t5x_te.checkpoints.info import RunInfo
from t5x_te.reporting.metrics_log import TRAIN_FILE
from t5x_te.reporting.run_record import ATTEMPTS_FOLDER, config_values
from t5x_te.runs.settings import SummaryLine, TrainRun

# These say where and how a result is computed, kept and reported, and not what it is.
_INCIDENTAL = {
    *("MODEL_DIR", "COLUMNS", "RESUME_WITH_CHANGES", "VOCABULARY", "UPLOAD_SAMPLES", "CHECKPOINT_MODE"),
    *("NUM_WORKERS", "COMPILATION_CACHE_DIR", "DATA_CACHE_DIR", "TFDS_DATA_DIR", "SEQIO_CACHE_DIRS", "PREPROCESSOR"),
    *("CHECKPOINT_PERIOD", "KEEP_CHECKPOINTS", "STATS_PERIOD", "TRACKERS", "PROFILE_STEPS", "WATCHDOG_SECONDS"),
    *("TP_SIZE", "FSDP_SIZE", "SHARD_OPTIMIZER", "NUM_MICROBATCHES", "REMAT_POLICY", "SCAN_LAYERS", "FUSED_KERNELS"),
    *("ALLOW_DATA_LOSS", "ALLOW_EVAL_OVERLAP", "STRICT_DATA", "SKIP_BAD_ROWS"),
    *("ON_LOSS_SPIKE", "LOSS_SPIKE_FACTOR", "EVAL_BATCH_SIZE", "FAST_DECODING", "train.random_seed"),
}
_ENDS = {"TRAIN_STEPS", "TRAIN_STEPS_RELATIVE", "EPOCHS"}
# These are checked against the checkpoint's own architecture, vocabulary and fingerprint.
_CHECKED_ELSEWHERE = (
    *("network.T5Config.vocab_size", "network.T5Config.default_vocab_size"),
    *("network.T5Config.default_scale_attn_logits", "utils.DatasetConfig.added_tokens"),
    *("LOSS", "train_script.train.loss"),
)


def settings_of(run: TrainRun) -> dict[str, Any]:
    """The run's gin settings, as a checkpoint records them."""
    return config_values(run.config_text) | {"ENABLE_TE": run.model.backend.use_te, **run.object_digests}


def describe_resume(run: TrainRun, saved: RunInfo) -> list[SummaryLine]:
    """A summary line for the settings that differ from those of the run's own checkpoint."""
    earlier = saved.settings or {}
    now = settings_of(run)
    changed = [name for name in changed_settings(earlier, now) if name != "train.random_seed"]
    changes = (f"{name} from {_shown(earlier, name)} to {_shown(now, name)}" for name in changed)
    return [f"Changed since the checkpoint: {'; '.join(changes)}."] if changed else []


def settings_that_need_steps(run: TrainRun, saved: RunInfo) -> list[str]:
    """The changed settings that would have led to another result, but for those that say where the run ends."""
    changed = changed_settings(saved.settings or {}, settings_of(run))
    return [name for name in changed if name not in _INCIDENTAL | _ENDS]


def changed_settings(earlier: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    """The names of the gin settings that the user has changed. What a path leads to is for the fingerprint."""
    changed = {name for name in now.keys() & earlier.keys() if earlier[name] != now[name]}
    # A macro that only one side has came with a release or with another setting; a binding is the user's.
    changed |= {name for name in now.keys() ^ earlier.keys() if "." in name}
    return sorted(name for name in changed.difference(_CHECKED_ELSEWHERE) if not name.lower().endswith("_path"))


def _shown(settings: Mapping[str, Any], name: str) -> str:
    return f"{settings[name]!r:.200}" if name in settings else "its default"


def has_metrics(model_dir: Path) -> bool:
    metrics = model_dir / TRAIN_FILE
    return metrics.is_file() and metrics.stat().st_size > 0


def describe_new_start(model_dir: Path) -> list[SummaryLine]:
    if not has_metrics(model_dir):
        return []
    return [
        f"{model_dir} has an earlier run's metrics but no checkpoint, so training starts anew. The metrics "
        f"move to {model_dir / ATTEMPTS_FOLDER}."
    ]
