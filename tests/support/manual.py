"""The code blocks of the README and the pages under docs/, and the files that they suppose."""

import csv
import gzip
import json
import re
import shlex

from tests.support.configs import DATES

# Run by tests of their own, as they need the GPU toolchain, several processes or minutes of quiet.
_ELSEWHERE = ("plan", "doctor", "benchmark", "check")
_GPU_NODE_RESULTS = "runs/gpu_node"


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.M | re.S)


def shell_lines(page):
    """The words of each line of a page's shell blocks."""
    lines = "".join(blocks(page, "sh")).replace("\\\n", " ").splitlines()
    return [shlex.split(line, comments=True) for line in lines]


def commands(page):
    """(name, arguments) of each `t5x-te NAME` on a page."""
    return [(words[1], words[2:]) for words in shell_lines(page) if words[:1] == ["t5x-te"]]


def brief_commands(page):
    """Those of `commands` that need only a CPU, with flags that make them short."""
    for name, arguments in commands(page):
        if name not in _ELSEWHERE and arguments != [_GPU_NODE_RESULTS]:
            yield name, [*arguments, *_shortening_flags(name, arguments)]


def _shortening_flags(name, arguments):
    if name == "eval":
        return ["--gin.EVALUATOR_NUM_EXAMPLES=2"]
    if name != "train" or "--dry_run" in arguments:
        return []
    flags = ["--gin.TRAIN_STEPS=2", "--gin.EPOCHS=None"]
    if "--batch-size" not in arguments:
        flags.append("--gin.BATCH_SIZE=1")
    if not {"--watch-metric", "--validation-fraction"} & set(arguments):
        flags += ["--gin.EVAL_PERIOD=0", "--gin.WATCH_METRIC=None"]
    return flags


def write_shown_files(page, folder):
    """Writes each gin or Python block whose first line is a comment with its file's name."""
    for text in [*blocks(page, "gin"), *blocks(page, "py")]:
        if name := re.match(r"# (\w+\.(?:gin|py))\n", text):
            (folder / name[1]).write_text(text)


def write_my_data(folder):
    """The `my_data/` that the manual supposes, with 64 training and 3 validation examples."""
    (folder / "my_data").mkdir()
    for split, count in (("train", 64), ("validation", 3)):
        with open(DATES / f"{split}.csv", newline="") as source, open(folder / "my_data" / f"{split}.csv", "w") as out:
            csv.writer(out).writerows(list(csv.reader(source))[: count + 1])


def write_my_text(folder, corpus):
    """The `my_text/` of the guides to pre-training, with some of WikiText's paragraphs as its documents."""
    (folder / "my_text").mkdir()
    for split, count in (("train", 200), ("validation", 20)):
        with gzip.open(corpus / f"wikitext2_{split}.jsonl.gz") as source:
            articles = [json.loads(line)["text"] for line in source]
        paragraphs = [line for article in articles for line in article.splitlines() if len(line) > 200]
        records = [json.dumps({"text": paragraph}) + "\n" for paragraph in paragraphs[:count]]
        (folder / "my_text" / f"{split}.jsonl").write_text("".join(records))


def write_data_for_losses(folder):
    """The pairs, queries and rewards of the page on losses."""
    words = ["river", "stone", "mill", "road", "field", "hill"]
    pairs = [f"spell: {word},{' '.join(word)},{word}\n" for word in words]
    (folder / "pairs.csv").write_text("inputs,chosen,rejected\n" + "".join(pairs))
    rewards = [f"spell: {word},{' '.join(word)},{len(word) / 5}\n" for word in words]
    (folder / "rewards.csv").write_text("inputs,targets,reward\n" + "".join(rewards))
    queries = [{"query": word, "positive": f"a {word}", "negatives": ["a cat", "a dog"]} for word in words]
    (folder / "queries.jsonl").write_text("".join(json.dumps(query) + "\n" for query in queries))


def write_reviews(folder):
    """The `reviews/` of the guide to mixtures."""
    (folder / "reviews").mkdir()
    for split, things in (("train", ("film", "book", "meal", "show")), ("validation", ("song",))):
        rows = [f"A fine {thing}.,1\nA dull {thing}.,0\n" for thing in things]
        (folder / "reviews" / f"{split}.csv").write_text("review,liked\n" + "".join(rows))
