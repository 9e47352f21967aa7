"""The manual's commands and programs, run as written on a little data, and its links.

The README's commands run in test_install.py. The cluster guide's `plan` runs in tests/gpu_toolchain, and its first job
in tests/slurm.
"""

import csv
import itertools
import os
import re
import shutil
import subprocess
import sys

import pytest

from tests.conftest import REPOSITORY
from tests.support.configs import TINY, gin_flags, run_module
from tests.support.manual import (
    blocks,
    brief_commands,
    shell_lines,
    write_data_for_losses,
    write_my_data,
    write_my_text,
    write_reviews,
    write_shown_files,
)

PAGES = [REPOSITORY / f"{name}.md" for name in ("README", "CONTRIBUTING", "CHANGELOG")]
PAGES += sorted((REPOSITORY / "docs").rglob("*.md"))
NOTES_ON_RESULTS = sorted((REPOSITORY / "baselines").rglob("README.md"))
GUIDES = REPOSITORY / "docs" / "guides"
WITH_COMMANDS = [page for page in PAGES[1:] if list(brief_commands(page)) or blocks(page, "python")]
# To save time, a tiny model stands in for a public one, except in `load` and in the guide to fine-tuning.
PUBLIC_MODEL = re.compile(r'(?<!load\(")google(-t5)?/[\w-]+')
TINY_RUN = "runs/mine"


@pytest.fixture(scope="module")
def workspace(tmp_path_factory, shared):
    """The files that the manual supposes. A tiny model stands in for the README's run."""
    folder = tmp_path_factory.mktemp("manual")
    write_my_data(folder)
    write_reviews(folder)
    write_data_for_losses(folder)
    write_my_text(folder, shared / "data" / "text")
    shutil.copy(folder / "my_data" / "validation.csv", folder / "questions.csv")
    shutil.copytree(shared / "data" / "mnli", folder / "data" / "mnli")
    shutil.copytree(shared / "golden/t5x/a_classic_v11/checkpoint_300", folder / "t5x_run" / "checkpoint_300")
    (folder / "baselines").symlink_to(REPOSITORY / "baselines")
    files = (TINY, "gin_configs/runs/pretrain.gin", "gin_configs/tasks/text_to_text.gin")
    sizes = {"TRAIN_STEPS": 2, "BATCH_SIZE": 1, "INPUT_LENGTH": 32, "TARGET_LENGTH": 16}
    flags = gin_flags(*files, DATA_PATH="my_data", MODEL_DIR=TINY_RUN, EVAL_PERIOD=2, WATCH_METRIC="loss", **sizes)
    run_module("train", *flags, cwd=folder)
    return folder


def run(*command, cwd, **environment):
    done = subprocess.run(command, cwd=cwd, env=os.environ | environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def predictions_in(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return [row["prediction"] for row in csv.DictReader(file)]


def follow_with_a_tiny_model(page, workspace):
    write_shown_files(page, workspace)
    for name, arguments in brief_commands(page):
        run_module(name, *(PUBLIC_MODEL.sub(TINY_RUN, word) for word in arguments), cwd=workspace)
    for program in blocks(page, "python"):
        run(sys.executable, "-c", PUBLIC_MODEL.sub(TINY_RUN, program), cwd=workspace)


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in WITH_COMMANDS if page.parent != GUIDES], ids=lambda page: page.name)
def test_the_commands_of_a_page(workspace, page):
    follow_with_a_tiny_model(page, workspace)


@pytest.mark.slow
def test_ctranslate2_serves_what_the_fine_tuned_model_predicts(tmp_path):
    """Two steps teach no dates, so the held-out question is one that the public model is sure of."""
    page = GUIDES / "fine-tune.md"
    question = "translate English to German: Good morning."
    serving = blocks(page, "python")[0].replace("3 March 2021", question)
    write_my_data(tmp_path)
    (tmp_path / "my_data/validation.csv").write_text(f"inputs,targets\n{question},Guten Morgen.\n")
    for name, arguments in brief_commands(page):
        run_module(name, *arguments, cwd=tmp_path, JAX_DISABLE_MOST_OPTIMIZATIONS="0")
    (converting,) = (words[1:] for words in shell_lines(page) if words[0] == "ct2-transformers-converter")
    run(sys.executable, "-m", "ctranslate2.converters.transformers", *converting, cwd=tmp_path)

    assert predictions_in(tmp_path / "dates.csv") == ["Guten Morgen."]
    assert run(sys.executable, "-c", serving, cwd=tmp_path) == "Guten Morgen.\n"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("guide", "result"),
    [
        ("continue-pretraining.md", "runs/domain_tuned/checkpoint_2"),
        ("from-transformers.md", "reviews_hf/model.safetensors"),
        ("out-of-memory.md", "xl.csv"),
        ("mixture.md", "sentiments.csv"),
    ],
)
def test_a_guide_leads_to_its_result(workspace, guide, result):
    follow_with_a_tiny_model(GUIDES / guide, workspace)
    assert (workspace / result).exists()


@pytest.mark.slow
def test_the_cluster_guides_job_is_ready_to_submit(workspace):
    page = GUIDES / "cluster.md"
    follow_with_a_tiny_model(page, workspace)
    (job,) = (words for words in shell_lines(page) if words[0] == "sbatch")
    script, *flags = itertools.dropwhile(lambda word: not word.endswith(".sh"), job)
    run(REPOSITORY / script, *flags, "--dry_run", cwd=workspace, PYTHON=sys.executable, PYTHONPATH=str(REPOSITORY))


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [*PAGES, *NOTES_ON_RESULTS], ids=lambda page: str(page.relative_to(REPOSITORY)))
def test_links_and_named_files_exist(page):
    for target in re.findall(r"\]\((?!https?:)([^)]+)\)", page.read_text()):
        path, _, anchor = target.partition("#")
        linked = page.parent / path if path else page
        assert linked.exists(), target
        assert not anchor or anchor in anchors(linked), target
    for path in re.findall(r"(?<![\w/.])((?:gin_configs|scripts|tests)/[\w/]+\.(?:gin|sh|py))", page.read_text()):
        assert (REPOSITORY / path).exists(), path


def test_the_pages_that_messages_and_comments_cite_exist():
    patterns = ("t5x_te/**/*.py", "scripts/**/*.sh", "scripts/*.py", "gin_configs/**/*.gin")
    text = "".join(path.read_text() for pattern in patterns for path in REPOSITORY.glob(pattern))
    cited = set(re.findall(r"docs/[\w/-]+\.md", text))
    assert "docs/configuration.md" in cited
    assert {page for page in cited if not (REPOSITORY / page).exists()} == set()


@pytest.mark.slow
def test_the_extensions_of_the_manual_train_together(tmp_path):
    page = REPOSITORY / "docs" / "extending.md"
    write_shown_files(page, tmp_path)
    (tmp_path / "mine.gin").write_text("".join(block for block in blocks(page, "gin") if "Spelling" not in block))
    (tmp_path / "words").mkdir()
    (tmp_path / "words" / "train.csv").write_text("word\nriver\nstone\n")
    (tmp_path / "words" / "validation.csv").write_text("word\nmill\n")
    flags = gin_flags("gin_configs/examples/quickstart.gin", "mine.gin", MODEL_DIR="run", TRAIN_STEPS=2)
    output = run_module(
        "train", *flags, "--gin.DATA_PATH=words", "--gin.INPUT_LENGTH=32", "--gin.TARGET_LENGTH=16", cwd=tmp_path
    )
    assert "same_length" in output
    assert "Backend: TF32" in output
    assert (tmp_path / "run" / "losses.csv").read_text().startswith("2,")
    slots = {path.name.split(".")[1] for path in tmp_path.glob("run/checkpoint_2/state/optimizer.*")}
    assert slots == {"count", "mu"}
