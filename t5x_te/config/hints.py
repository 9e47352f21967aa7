"""What to tell a user who gives a name that is not one of our macros. Imports nothing heavy."""

import difflib
import re
from collections.abc import Callable, Collection

from t5x_te.config.forms import FORMS

Spelling = Callable[[str], str]  # From a macro to the name that the user types: a flag, a keyword, or the macro.

# What transformers, its example scripts, PEFT and habit call a macro that means the same.
_SYNONYMS = {
    "LEARNING_RATE": ("LR",),
    "ENABLE_FP8": ("FP8",),
    "TRAIN_STEPS": ("MAX_STEPS", "STEPS"),
    "EPOCHS": ("NUM_TRAIN_EPOCHS",),
    "RANDOM_SEED": ("SEED", "DATA_SEED"),
    "CLIP_NORM": ("MAX_GRAD_NORM",),
    "LABEL_SMOOTHING": ("LABEL_SMOOTHING_FACTOR",),
    "INPUT_LENGTH": ("MAX_SOURCE_LENGTH", "MAX_INPUT_LENGTH", "MAX_SEQ_LENGTH"),
    "TARGET_LENGTH": ("MAX_TARGET_LENGTH",),
    "MAX_DECODE_LENGTH": ("MAX_NEW_TOKENS", "GENERATION_MAX_LENGTH", "VAL_MAX_TARGET_LENGTH"),
    "MIN_DECODE_LENGTH": ("MIN_LENGTH", "MIN_NEW_TOKENS"),
    "NUM_BEAMS": ("BEAM_SIZE", "GENERATION_NUM_BEAMS"),
    "STATS_PERIOD": ("LOGGING_STEPS",),
    "CHECKPOINT_PERIOD": ("SAVE_STEPS",),
    "KEEP_CHECKPOINTS": ("SAVE_TOTAL_LIMIT",),
    "WATCH_METRIC": ("METRIC_FOR_BEST_MODEL",),
    "EVAL_BEFORE_TRAINING": ("EVAL_ON_START",),
    "EVALUATOR_NUM_EXAMPLES": ("MAX_EVAL_SAMPLES",),
    "EARLY_STOPPING_MIN_DELTA": ("EARLY_STOPPING_THRESHOLD",),
    "TRACKERS": ("REPORT_TO",),
    "NUM_WORKERS": ("DATALOADER_NUM_WORKERS", "PREPROCESSING_NUM_WORKERS"),
    "DATA_PATH": ("TRAIN_FILE", "TEST_FILE", "DATASET_NAME"),
    "VOCABULARY": ("TOKENIZER_NAME",),
    "DPO_BETA": ("BETA",),
    "REFERENCE_CHECKPOINT_PATH": ("REF_MODEL", "REFERENCE"),
    "TEACHER_CHECKPOINT_PATH": ("TEACHER_MODEL", "TEACHER"),
    "LORA_RANK": ("R", "LORA_R"),
    "LORA_TARGETS": ("TARGET_MODULES", "LORA_TARGET_MODULES"),
    "LORA_MODULES_TO_SAVE": ("MODULES_TO_SAVE",),
}

# Names whose nearest macro means something else, or takes other values.
_EXPLANATIONS = {
    ("GRADIENT_ACCUMULATION_STEPS",): (
        "Set BATCH_SIZE to the whole batch of one update, in packed sequences over all devices. If that does not fit "
        "in memory, NUM_MICROBATCHES divides it into parts; it never enlarges it."
    ),
    ("PER_DEVICE_TRAIN_BATCH_SIZE", "TRAIN_BATCH_SIZE"): (
        "BATCH_SIZE is the whole batch of one update, over all devices. It counts packed sequences, each of which "
        "holds several examples; with PACK=False it counts examples. By default it is fitted to the data."
    ),
    ("PER_DEVICE_EVAL_BATCH_SIZE",): (
        "The examples decoded at once, over all devices, are EVAL_BATCH_SIZE in training, and BATCH_SIZE in eval and "
        "infer."
    ),
    ("WARMUP_RATIO",): "Set WARMUP_STEPS, which is a number of steps. A dry run gives the run's steps.",
    ("LR_SCHEDULER_TYPE",): "Set SCHEDULE to 'linear', 'cosine' or 'wsd'. Fine-tuning's default is a constant rate.",
    ("BF16", "TF32"): "DTYPE='bfloat16' is the default on a GPU, so leave it out. DTYPE='float32' turns it off.",
    ("FP16",): "T5 overflows in float16. DTYPE='bfloat16' is the default on a GPU, so leave it out.",
    ("GRADIENT_CHECKPOINTING",): "A run recomputes activations if it must, so leave it out. REMAT_POLICY overrides it.",
    ("EVAL_STRATEGY", "EVALUATION_STRATEGY"): "Set EVAL_PERIOD to a number of steps, to 'epoch', or to 0 for never.",
    ("SAVE_STRATEGY",): "Set CHECKPOINT_PERIOD to a number of steps or to 'epoch'. SAVE_CHECKPOINTS=False saves none.",
    ("LOAD_BEST_MODEL_AT_END",): "With WATCH_METRIC='loss' or another metric, the run's folder stands for its best.",
    ("GREATER_IS_BETTER",): "Set WATCH_MODE to 'max' or 'min'. The usual metrics need neither.",
    ("RESUME_FROM_CHECKPOINT",): "A run resumes whenever it finds its checkpoint in MODEL_DIR, so leave it out.",
    ("OVERWRITE_OUTPUT_DIR",): "Training needs a MODEL_DIR of its own. OVERWRITE lets eval and infer replace results.",
    ("DO_TRAIN", "DO_EVAL", "PREDICT_WITH_GENERATE"): (
        "Fine-tuning decodes and scores the validation split if there is one, so leave it out."
    ),
    ("VALIDATION_FILE",): (
        "DATA_PATH can be a folder with both splits, or a dict such as {'train': 'a.csv', 'validation': 'b.csv'}."
    ),
    ("MAX_TRAIN_SAMPLES",): "Take a slice, as in TRAIN_SPLIT='train[:1000]'.",
    ("TEXT_COLUMN", "SUMMARY_COLUMN"): "Name the columns with TEMPLATE='{article}' and TARGET_TEMPLATE='{summary}'.",
    ("SOURCE_PREFIX", "PREFIX", "PROMPT"): "Put it in the template, as in TEMPLATE='summarize: {inputs}'.",
    ("MAX_LENGTH",): "INPUT_LENGTH limits the inputs, TARGET_LENGTH the targets, and MAX_DECODE_LENGTH a prediction.",
    ("DO_SAMPLE",): "A TEMPERATURE above 0 samples.",
    ("NUM_RETURN_SEQUENCES",): "Set NUM_BEAMS to that number, with RETURN_ALL_DECODES=True.",
    ("OPTIM",): "The default is AdamW. For Adafactor, add the gin file gin_configs/optimizers/adafactor.gin.",
    ("ADAM_BETA1", "ADAM_BETA2", "ADAM_EPSILON"): "Bind AdamW.b1, AdamW.b2 or AdamW.eps in gin.",
    ("LORA_DROPOUT",): "Adapters have no dropout of their own. DROPOUT_RATE is the model's.",
    ("FSDP", "DEEPSPEED"): "FSDP_SIZE=-1 shards the weights and the optimizer over all devices.",
    ("ENABLE_TE",): "It is an environment variable: start the command with ENABLE_TE=1.",
}

# Names whose macro depends on the command.
_OUTPUTS = ("OUTPUT_DIR", "OUTPUT")
_CHECKPOINTS = ("MODEL_NAME_OR_PATH",)

_MACRO_OF = {name: macro for macro, names in _SYNONYMS.items() for name in names}
_EXPLANATION_OF = {name: text for names, text in _EXPLANATIONS.items() for name in names}
FOREIGN_NAMES = frozenset((*_MACRO_OF, *_EXPLANATION_OF, *_OUTPUTS, *_CHECKPOINTS))


def as_flag(macro: str) -> str:
    return "--output" if macro == FORMS["infer"].output else "--" + macro.lower().replace("_", "-")


def hint_for(name: str, known: Collection[str], command: str, spell: Spelling = str) -> str:
    """A sentence or two on what to set in place of `name`, or of the foreign name that it is a misspelling of."""
    near = difflib.get_close_matches(name.upper(), [*known, *FOREIGN_NAMES], n=1)
    if not near:
        return "docs/configuration.md lists the settings."
    if explanation := _EXPLANATION_OF.get(near[0]):
        return re.sub(r"\b[A-Z][A-Z_0-9]+\b", lambda word: spell(word[0]) if word[0] in known else word[0], explanation)
    form = FORMS[command]
    checkpoint, _ = form.operands.values()
    macros = _MACRO_OF | dict.fromkeys(_OUTPUTS, form.output) | dict.fromkeys(_CHECKPOINTS, checkpoint)
    return f"Did you mean {spell(macros.get(near[0], near[0]))!r}?"
