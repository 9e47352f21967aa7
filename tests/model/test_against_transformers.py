"""Loss and gradients on public weights, against transformers on PyTorch."""

import numpy as np
import pytest

from t5x_te.checkpoints.opening import load_params, open_checkpoint
from t5x_te.model.parameters import flatten
from t5x_te.model.relative_bias import relative_buckets
from t5x_te.training.losses import CrossEntropy
from tests.support.backends import gradients_of, relative_error
from tests.support.tiny import features_of, make_model, mesh_of

pytestmark = pytest.mark.slow

PAIRS = [
    ("translate English to German: The house is wonderful.", "Das Haus ist wunderbar."),
    ("mnli hypothesis: It rains. premise: The street is wet, and everyone carries an umbrella.", "entailment"),
]


def their_name(name):
    side, *rest = name.split("/")
    fixed = {
        "token_embedder/embedding": "shared.weight",
        "decoder/logits_dense/kernel": "lm_head.weight",
        f"{side}/{side}_norm/scale": f"{side}.final_layer_norm.weight",
        f"{side}/relpos_bias/rel_embedding": f"{side}.block.0.layer.0.SelfAttention.relative_attention_bias.weight",
    }
    if name in fixed:
        return fixed[name]
    part = rest[1]
    cross = "cross" in part or part.startswith("encoder_decoder")
    position = (1 if side == "encoder" else 2) if "mlp" in part else int(cross)
    if part.endswith("norm"):
        leaf = "layer_norm"
    elif part == "mlp":
        leaf = f"DenseReluDense.{rest[2]}"
    else:
        leaf = f"{'EncDec' if cross else 'Self'}Attention.{rest[2][0]}"
    return f"{side}.block.{rest[0].removeprefix('layers_')}.layer.{position}.{leaf}.weight"


@pytest.mark.parametrize("name", ["google-t5/t5-small", "google/flan-t5-small"])
def test_loss_and_every_gradient(name):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    checkpoint = open_checkpoint(name)
    examples = [[[*checkpoint.vocabulary.encode(text), 1] for text in pair] for pair in PAIRS]
    model = make_model(architecture=checkpoint.architecture, scan_layers=True)
    params = load_params(checkpoint, checkpoint.architecture, model.param_shardings(mesh_of()))
    ours = gradients_of(model, features_of([examples], 64, 16), params, loss=CrossEntropy())

    peer = transformers.T5ForConditionalGeneration.from_pretrained(name, dtype=torch.float32).eval()
    loss = sum(peer(torch.tensor([x]), labels=torch.tensor([y])).loss * len(y) for x, y in examples)
    loss.backward()

    assert ours.sums.loss == pytest.approx(loss.item(), rel=1e-4)
    grads, theirs = flatten(ours.grads), dict(peer.named_parameters())
    assert len(grads) == len(theirs)
    for path, grad in grads.items():
        expected = theirs[their_name(path)].grad.numpy()
        assert relative_error(grad, expected if path.startswith("token_embedder") else expected.T) < 1e-3, path


@pytest.mark.parametrize("bidirectional", [True, False])
def test_relative_buckets(bidirectional):
    torch, t5 = pytest.importorskip("torch"), pytest.importorskip("transformers.models.t5.modeling_t5")
    offsets = np.arange(-1000, 1000)
    expected = t5.T5Attention._relative_position_bucket(torch.tensor(offsets), bidirectional, 32, 128)
    np.testing.assert_array_equal(relative_buckets(offsets, bidirectional, 32, 128), expected)
