"""LoRA training in transformers with PEFT. Imports no JAX, which would add to its memory."""

import importlib.metadata
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

Pair = tuple[list[int], ...]  # the ids of an example's inputs, and of each of its targets

PEER_PACKAGES = "torch", "transformers", "peft"

_IGNORED = -100  # as a label


def peer_versions(packages: Sequence[str] = PEER_PACKAGES) -> dict[str, str]:
    return {name: importlib.metadata.version(name) for name in packages}


def unpacked(batch: Mapping[str, np.ndarray]) -> list[Pair]:
    """The examples in a batch of our packed sequences."""

    def side(tokens: str, ids: str) -> list[list[int]]:
        rows = zip(batch[tokens], batch[ids], strict=True)
        return [row[segments == n].tolist() for row, segments in rows for n in range(1, segments.max() + 1)]

    inputs = side("encoder_input_tokens", "encoder_segment_ids")
    targets = side("decoder_target_tokens", "decoder_segment_ids")
    each = len(targets) // len(inputs)
    return list(zip(inputs, *(targets[field::each] for field in range(each)), strict=True))


def by_length(pairs: Sequence[Pair], size: int) -> list[list[Pair]]:
    """Batches of neighbours in length, which leaves next to no padding."""
    ordered = sorted(pairs, key=lambda pair: len(pair[0]))
    return [ordered[start : start + size] for start in range(0, len(ordered), size)]


def padded(rows: Sequence[Sequence[int]], fill: int) -> Any:
    import torch

    return torch.nn.utils.rnn.pad_sequence([torch.tensor(row) for row in rows], True, fill)


class PeftTrainer:
    """A trainer with clipped AdamW on the mean loss per target token, in float32.

    `lora` holds arguments of `LoraConfig`, and `rates` the learning rate of each step.
    """

    def __init__(self, name: str, lora: Mapping[str, Any], dropout_rate: float, rates: Sequence[float]) -> None:
        import peft
        import torch
        import transformers

        torch.manual_seed(0)
        base = transformers.AutoModelForSeq2SeqLM.from_pretrained(name, dtype=torch.float32, dropout_rate=dropout_rate)
        self.model: Any = peft.get_peft_model(base, peft.LoraConfig(task_type="SEQ_2_SEQ_LM", **lora)).train()
        self._trained = [weight for weight in self.model.parameters() if weight.requires_grad]
        self._optimizer = torch.optim.AdamW(self._trained, weight_decay=0.01, fused=True)
        self._rates = iter(rates)

    def step(self, microbatches: Sequence[Sequence[Pair]]) -> float:
        """One update. Returns its loss."""
        import torch

        tokens = sum(len(targets) for pairs in microbatches for _, targets in pairs)
        total = 0.0
        for pairs in microbatches:
            inputs, targets = zip(*pairs, strict=True)
            ids = padded(inputs, 0)
            labels = padded(targets, _IGNORED)
            mean = self.model(input_ids=ids, attention_mask=ids > 0, labels=labels, use_cache=False).loss
            loss = mean * sum(map(len, targets)) / tokens
            loss.backward()
            total += loss.item()
        torch.nn.utils.clip_grad_norm_(self._trained, 1.0)
        self._optimizer.param_groups[0]["lr"] = next(self._rates)
        self._optimizer.step()
        self._optimizer.zero_grad()
        return total


def peft_rounds(settings: Mapping[str, Any], rounds: Sequence[Sequence[Sequence[Pair]]]) -> Callable[[], object]:
    """Each call takes a step on each batch of the next round."""
    trainer = PeftTrainer(**settings)
    waiting = iter(rounds)
    return lambda: [trainer.step([batch]) for batch in next(waiting)]
