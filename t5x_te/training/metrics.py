"""What a step counts on the device, and T5X's metrics worked out from those counts on the host."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp

from t5x_te.model.network import Features, segments
from t5x_te.training.losses import Loss, Sums

Totals = dict[str, jax.Array]


def batch_totals(loss: Loss, batch: Features, sums: Sums, pad_id: int) -> Totals:
    weights = loss.weights(batch)
    inputs = segments(batch, "encoder", pad_id)
    targets = segments(batch, "decoder", pad_id)
    totals = {
        **loss.totals(sums, weights),
        "loss": sums.loss / loss.divisor(weights),
        "summed_loss": sums.loss,
        "weight": weights.sum(),
        "examples": batch.get("decoder_example_ids", targets).max(axis=1).sum(),
        "input_tokens": (inputs > 0).sum(),
        "target_tokens": (targets > 0).sum(),
        "steps": 1,
        "input_slots": inputs.size,
        "target_slots": targets.size,
    }
    return {name: jnp.asarray(value, jnp.float32) for name, value in totals.items()}


def add_totals(total: Mapping[str, float], step: Mapping[str, float]) -> dict[str, float]:
    return {name: total.get(name, 0.0) + float(value) for name, value in step.items()}


def summarise(loss: Loss, total: Mapping[str, float]) -> dict[str, float]:
    """Metrics over some steps: the loss's own, and those of any run, under T5X's names."""
    count = total["steps"]
    slots = total["target_slots"]
    metrics = {
        **loss.summarise(total),
        "effective_batch_size/encoder": total["examples"] / count,
        "effective_batch_size/decoder": total["examples"] / count,
        "non_padding_fraction/encoder": total["input_tokens"] / total["input_slots"],
        "non_padding_fraction/decoder": total["target_tokens"] / slots,
        "non_padding_fraction/overall": (total["input_tokens"] + total["target_tokens"])
        / (total["input_slots"] + slots),
    }
    if "gradient_norm" in total:
        metrics["gradient_norm"] = total["gradient_norm"] / count
    if "learning_rate" in total:
        metrics["learning_rate"] = total["learning_rate"] / count
    return metrics
