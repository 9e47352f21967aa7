"""DPO and distillation in transformers on PyTorch. Imports no JAX, which would add to its memory."""

from collections.abc import Callable, Sequence
from typing import Any

from t5x_te.benchmarks.lora_peer import Pair, padded

Step = Sequence[Sequence[Pair]]  # microbatches

_IGNORED = -100  # as a label


class PeerDpo:
    """With `encodes_once` both answers share the encoder's output. Otherwise each has a copy of the inputs."""

    def __init__(self, name: str, beta: float, encodes_once: bool) -> None:
        self.model = _model(name, dropout_rate=0.0).train()
        self._reference = _model(name).requires_grad_(False)
        self._beta = beta
        self._encodes_once = encodes_once

    def loss_sum(self, examples: Sequence[Pair]) -> Any:
        import torch

        inputs, chosen, rejected = zip(*examples, strict=True)
        ids = padded(inputs, 0)
        labels = padded(chosen + rejected, _IGNORED)
        with torch.no_grad():
            usual = self._log_odds(self._reference, ids, labels)
        margins = self._beta * (self._log_odds(self.model, ids, labels) - usual)
        return -torch.nn.functional.logsigmoid(margins).sum()

    def _log_odds(self, model: Any, ids: Any, labels: Any) -> Any:
        import torch

        twice = ids.repeat(2, 1)
        if self._encodes_once:
            encoded = model.encoder(input_ids=ids, attention_mask=ids > 0).last_hidden_state
            logits = _logits(model, twice, labels, encoder_outputs=(encoded.repeat(2, 1, 1),))
        else:
            logits = _logits(model, twice, labels)
        losses = torch.nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="none")
        of_chosen, of_rejected = losses.view_as(labels).sum(1).chunk(2)
        return of_rejected - of_chosen


class PeerDistillation:
    """The student has the first `layers` of each of its teacher's stacks. The temperature is 1."""

    def __init__(self, name: str, layers: int, weight: float, dropout_rate: float) -> None:
        self.model = _model(name, dropout_rate=dropout_rate, num_layers=layers, num_decoder_layers=layers).train()
        self._teacher = _model(name).requires_grad_(False)
        self._weight = weight

    def loss_sum(self, examples: Sequence[Pair]) -> Any:
        import torch

        inputs, targets = zip(*examples, strict=True)
        ids = padded(inputs, 0)
        labels = padded(targets, _IGNORED)
        is_real = labels != _IGNORED
        with torch.no_grad():
            teacher = _logits(self._teacher, ids, labels)[is_real].log_softmax(-1)
        student = _logits(self.model, ids, labels)[is_real].log_softmax(-1)
        cross_entropy = torch.nn.functional.nll_loss(student, labels[is_real], reduction="sum")
        kl = torch.nn.functional.kl_div(student, teacher, reduction="sum", log_target=True)
        return (1 - self._weight) * cross_entropy + self._weight * kl


def peer_rounds(
    make_loss: Callable[[], PeerDpo | PeerDistillation], learning_rate: float, rounds: Sequence[Sequence[Step]]
) -> Callable[[], None]:
    """Each call takes the steps of the next round, with clipped AdamW in float32."""
    import torch

    torch.manual_seed(0)
    loss = make_loss()
    optimizer = torch.optim.AdamW(loss.model.parameters(), learning_rate, weight_decay=0.01, fused=True)
    waiting = iter(rounds)

    def one_round() -> None:
        for microbatches in next(waiting):
            for examples in microbatches:
                (loss.loss_sum(examples) / sum(map(len, microbatches))).backward()
            torch.nn.utils.clip_grad_norm_(loss.model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()

    return one_round


def _model(name: str, **config: Any) -> Any:
    import torch
    import transformers

    transformers.logging.set_verbosity_error()  # It lists the layers that a student leaves out.
    return transformers.AutoModelForSeq2SeqLM.from_pretrained(name, dtype=torch.float32, **config)


def _logits(model: Any, ids: Any, labels: Any, **arguments: Any) -> Any:
    """Given the labels themselves, the model would also work out a cross-entropy."""
    shifted = model.prepare_decoder_input_ids_from_labels(labels)
    return model(ids, attention_mask=ids > 0, decoder_input_ids=shifted, use_cache=False, **arguments).logits
