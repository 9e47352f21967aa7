"""Adapters that go to PEFT and come from it, against PEFT's own logits and gradients."""

import dataclasses
import json
import shutil

import numpy as np
import pytest

import t5x_te
from t5x_te.checkpoints import adapters
from t5x_te.checkpoints.conversion import convert
from t5x_te.checkpoints.opening import open_checkpoint
from t5x_te.checkpoints.source import Base
from t5x_te.checkpoints.writer import CheckpointWriter
from t5x_te.errors import UserError
from t5x_te.model.lora import adaptable
from t5x_te.model.parameters import flatten, unflatten
from t5x_te.training.freezing import Tuning
from t5x_te.training.losses import CrossEntropy
from tests.support.backends import relative_error, tiny_params
from tests.support.checkpoints import save_weights
from tests.support.lora import lively_factors, tuned_gradients
from tests.support.tiny import TINY, features_of, make_model, random_examples

pytestmark = pytest.mark.slow

FLAN = "google/flan-t5-small"
GATED = dataclasses.replace(TINY, vocab_size=384)
TIED = dataclasses.replace(GATED, mlp_activations=("relu",), logits_via_embedding=True)  # T5 1.0
EXAMPLES = random_examples(2)
ROW = features_of([EXAMPLES])


@pytest.fixture(scope="module")
def peft():
    return pytest.importorskip("peft")


@pytest.fixture(scope="module")
def bases(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bases")
    for name, architecture in (("gated", GATED), ("tied", TIED)):
        native = save_weights(folder / f"{name}_native", architecture, flatten(tiny_params(architecture)))
        convert(native, folder / name, "hf")
    return {"gated": str(folder / "gated"), "tied": str(folder / "tied"), "flan": FLAN}


def their_model(name):
    import transformers

    return transformers.AutoModelForSeq2SeqLM.from_pretrained(name, dtype="float32")


def saved_by_peft(peft, base, folder, safe_serialization=True, rows=None, change=(), **config):
    """`change` names the modules whose saved copies are moved, all of them by the same amounts."""
    import torch

    torch.manual_seed(0)
    whole = their_model(base)
    if rows:
        whole.resize_token_embeddings(rows, mean_resizing=False)
    model = peft.get_peft_model(whole, peft.LoraConfig(task_type="SEQ_2_SEQ_LM", **config))
    noise = 0.2 * torch.randn_like(whole.shared.weight)
    for name, weight in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(weight, std=0.02)
        if any(f"{module}.modules_to_save" in name for module in change):
            weight.data += noise
    model.save_pretrained(folder, safe_serialization=safe_serialization, save_embedding_layers=bool(rows))
    return model.eval()


def assert_same_logits(path, peer):
    """Leaves the gradients of the summed loss in the peer."""
    import torch

    outputs = [peer(input_ids=torch.tensor(x[None]), labels=torch.tensor(y[None])) for x, y in EXAMPLES]
    sum(output.loss * output.logits.shape[1] for output in outputs).backward()
    expected = np.concatenate([output.logits[0].detach().numpy() for output in outputs])
    found = t5x_te.load(path).logits(ROW)[0, : len(expected)]
    np.testing.assert_allclose(found, expected, atol=1e-4, rtol=0)


def assert_same_gradients(path, peer):
    checkpoint = open_checkpoint(path)
    architecture, modules = checkpoint.architecture, adaptable(checkpoint.architecture)
    model = make_model(architecture=architecture, scan_layers=True)
    model = dataclasses.replace(model, lora=checkpoint.lora, frozen=frozenset(model.specs))
    params = unflatten({name: tensor.read() for name, tensor in checkpoint.params.items()})
    ours = flatten(tuned_gradients(model, ROW, params=params, loss=CrossEntropy()).grads)
    theirs = {name: weight.grad.numpy() for name, weight in peer.named_parameters() if weight.requires_grad}
    assert len(ours) == len(theirs)
    for adapter in checkpoint.lora:
        for factor, letter in zip(adapter.factors, "AB", strict=True):
            expected = theirs[f"base_model.model.{modules[adapter.kernel]}.lora_{letter}.default.weight"]
            assert relative_error(ours[factor], expected.T) < 1e-3, factor


@pytest.mark.parametrize(
    ("base", "tuning"),
    [("flan", Tuning(8, 16)), ("tied", Tuning(3, 5, "all-linear", freeze=["encoder/layers_1"]))],
    ids=["flan", "tied"],
)
def test_our_adapter_in_peft(peft, bases, tmp_path, base, tuning):
    whole = open_checkpoint(bases[base])
    lora = tuning.applied_to(make_model(architecture=whole.architecture)).lora
    record = adapters.to_json(lora, Base(whole.path, adapters.weights_checksum(whole)))
    with CheckpointWriter(tmp_path / "run", whole.architecture, whole.vocabulary, adapter=record) as writer:
        writer.save(1, {f"params/{name}": x for name, x in lively_factors(lora, whole.architecture).items()})
    convert(tmp_path / "run", tmp_path / "peft", "peft")

    peer = peft.PeftModel.from_pretrained(their_model(bases[base]), tmp_path / "peft", is_trainable=True).eval()
    assert peer.peft_config["default"].base_model_name_or_path == bases[base]
    assert_same_logits(tmp_path / "run", peer)
    assert_same_gradients(tmp_path / "run", peer)


@pytest.mark.parametrize(
    ("base", "config"),
    [
        ("flan", {"r": 8, "lora_alpha": 32, "lora_dropout": 0.1}),
        (
            "gated",
            {
                "target_modules": "all-linear",
                "use_rslora": True,
                "rank_pattern": {"EncDecAttention.k": 2, r"encoder\.block\.1\..*\.wi_1": 3},
                "alpha_pattern": {"o": 20},
                "safe_serialization": False,
            },
        ),
    ],
    ids=["flan", "uneven"],
)
def test_pefts_adapter_here(peft, bases, tmp_path, base, config):
    peer = saved_by_peft(peft, bases[base], tmp_path / "theirs", **config)
    assert_same_logits(tmp_path / "theirs", peer)
    assert_same_gradients(tmp_path / "theirs", peer)
    if base != "flan":
        convert(tmp_path / "theirs", tmp_path / "back", "peft")
        back = peft.PeftModel.from_pretrained(their_model(bases[base]), tmp_path / "back", is_trainable=True)
        assert_same_logits(tmp_path / "theirs", back.eval())
        convert(tmp_path / "theirs", tmp_path / "merged", "hf")
        assert_same_logits(tmp_path / "theirs", their_model(tmp_path / "merged").eval())


@pytest.mark.parametrize(
    ("base", "modules", "rows"),
    [
        ("gated", ["lm_head"], None),
        ("gated", ["embed_tokens", "lm_head"], 392),
        ("gated", ["shared"], None),
        ("tied", ["lm_head"], None),
        ("tied", ["embed_tokens"], None),
        ("tied", ["shared", "embed_tokens", "lm_head"], None),
        ("tied", ["shared", "lm_head"], 392),
        ("tied", [], 392),
    ],
    ids=str,
)
def test_a_saved_embedding_and_head_in_and_out(peft, bases, tmp_path, base, modules, rows):
    moved = [module for module in modules if module != "shared" or not rows]  # Training never moves that copy.
    peer = saved_by_peft(peft, bases[base], tmp_path / "theirs", rows=rows, change=moved, modules_to_save=modules)
    assert_same_logits(tmp_path / "theirs", peer)
    convert(tmp_path / "theirs", tmp_path / "back", "peft")
    back = peft.AutoPeftModelForSeq2SeqLM.from_pretrained(tmp_path / "back", is_trainable=True)
    assert_same_logits(tmp_path / "theirs", back.eval())
    convert(tmp_path / "theirs", tmp_path / "merged", "hf")
    assert_same_logits(tmp_path / "theirs", their_model(tmp_path / "merged").eval())


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"use_dora": True}, "sets use_dora"),
        ({"init_lora_weights": "pissa"}, "began as 'pissa'"),
        ({"modules_to_save": ["final_layer_norm"]}, "final_layer_norm.*merge_and_unload"),
        ({"target_modules": ["q", "lm_head"]}, "lm_head.*merge_and_unload"),
    ],
)
def test_what_computes_something_else_is_refused(peft, bases, tmp_path, config, message):
    saved_by_peft(peft, bases["gated"], tmp_path, **config)
    with pytest.raises(UserError, match=message):
        open_checkpoint(tmp_path)


def test_an_adapter_that_does_not_fit_its_config_or_base(peft, bases, tmp_path):
    saved_by_peft(peft, bases["gated"], tmp_path / "good", target_modules=["q", "wi_0"])
    config = json.loads((tmp_path / "good/adapter_config.json").read_text())
    for number, (change, message) in enumerate(
        (
            ({"r": 4}, "Check its rank"),
            ({"base_model_name_or_path": bases["tied"]}, "wi_0.*If that is the right base"),
            ({"base_model_name_or_path": None}, "does not name its base"),
            ({"peft_type": "IA3"}, "of the type 'IA3'"),
        )
    ):
        folder = shutil.copytree(tmp_path / "good", tmp_path / str(number))
        (folder / "adapter_config.json").write_text(json.dumps(config | change))
        with pytest.raises(UserError, match=message):
            open_checkpoint(folder)
