#!/usr/bin/env bash
# Runs the named baselines and records each under baselines/runs/.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

NAMES=(pretrain_{plain,xla_fp8,te_fp8} mnli_{plain,xla_fp8,te_fp8,lora} squad_finetune
  t5_small_{mnli_matched,mnli_mismatched,squad} kernels_{fused,xla}
  student_{alone,distilled} dpo ranking)
DATA=${T5X_TE_TEST_DATA:-../shared}/data
RUNS=${RUNS:-runs/baselines}
RECORDS=${RECORDS:-baselines/runs}
PYTHON=${PYTHON:-.venv/bin/python}
TE_PYTHON=${TE_PYTHON:-.venv-gpu/bin/python}

usage() {
  cat <<END
Usage: baselines/reproduce.sh NAME... [--dry_run] [--gin.SETTING=VALUE...]

Names: ${NAMES[*]}, or all

--dry_run prints the commands, and runs none.
Relative paths start at the repository. A run that was stopped continues; remove its folder to repeat it.
  T5X_TE_TEST_DATA  holds data/text, data/mnli and data/squad (../shared)
  RUNS              receives the runs, with checkpoints and predictions ($RUNS)
  RECORDS           receives their small files ($RECORDS)
  PYTHON, TE_PYTHON the interpreters without and with Transformer Engine ($PYTHON, $TE_PYTHON)
END
}

MNLI_LENGTHS=(--gin.INPUT_LENGTH=512 --gin.TARGET_LENGTH=48)
SQUAD_LENGTHS=(--gin.INPUT_LENGTH=960 --gin.TARGET_LENGTH=64)
GREEDY_FLOAT32=(--gin.USE_GENERATION_CONFIG=False --gin.DTYPE=float32)

# Runs a command or, in a dry run, prints it.
run() { if ((DRY_RUN)); then printf '%q ' "$@" && echo; else "$@"; fi; }

# keep FILE COMMAND...: also writes the command's output to a file under RECORDS.
keep() { if ((DRY_RUN)); then run "${@:2}"; else "${@:2}" | tee "$RECORDS/$1"; fi; }

# launch train|eval FOLDER BACKEND TASK DATA_FOLDER GIN_FLAGS...
launch() {
  local command=$1 folder=$RUNS/$2 backend=$3 task=$4 data=$DATA/$5
  shift 5
  local python=$PYTHON te=0 flags=("$@" "--gin_file=gin_configs/tasks/$task.gin" "--gin.DATA_PATH=$data")
  [[ $backend == plain ]] || flags+=(--gin.ENABLE_FP8=True)
  if [[ $backend == te_fp8 ]]; then
    python=$TE_PYTHON te=1
    flags+=(--gin.TransformerEngineConfig.emulate=True)
  fi
  if [[ $command == train ]]; then
    flags+=("--gin.MODEL_DIR=$folder")
  else
    flags+=("--gin.EVAL_OUTPUT_DIR=$folder")
  fi
  run env "ENABLE_TE=$te" "$python" -m "t5x_te.$command" "${flags[@]}" "${EXTRA_FLAGS[@]}"
  run "$PYTHON" baselines/record.py "$folder" --into "$RECORDS"
}

# pretrain BACKEND
pretrain() {
  launch train "pretrain_$1" "$1" span_corruption text \
    --gin_file=gin_configs/models/t5_1_1/tiny.gin --gin_file=gin_configs/runs/pretrain.gin \
    --gin.TRAIN_STEPS=1000 --gin.EVAL_PERIOD=100 --gin.STATS_PERIOD=20 --gin.RANDOM_SEED=0 \
    --gin.INPUT_LENGTH=128 --gin.TARGET_LENGTH=32 --gin.EVAL_STEPS=50 \
    --gin.LEARNING_RATE=3e-3 --gin.WARMUP_STEPS=100 --gin.EVAL_BEFORE_TRAINING=True
}

# finetune FOLDER BACKEND TASK GIN_FLAGS...: scores before and after.
finetune() {
  launch train "$1" "$2" "$3" "$3" \
    --gin_file=gin_configs/models/from_checkpoint.gin --gin_file=gin_configs/runs/finetune.gin \
    --gin.INITIAL_CHECKPOINT_PATH=google/flan-t5-small --gin.TRAIN_STEPS=100 --gin.PACK=True \
    --gin.LEARNING_RATE=3e-4 --gin.DROPOUT_RATE=0.1 --gin.RANDOM_SEED=0 --gin.STATS_PERIOD=5 \
    --gin.EVAL_PERIOD=100 --gin.EVAL_STEPS=4 --gin.EVAL_BEFORE_TRAINING=True "${@:4}"
}

# evaluate FOLDER BACKEND TASK CHECKPOINT GIN_FLAGS...
evaluate() {
  launch eval "$1" "$2" "$3" "$3" \
    --gin_file=gin_configs/models/from_checkpoint.gin --gin_file=gin_configs/runs/eval.gin \
    "--gin.CHECKPOINT_PATH=$4" "${@:5}"
}

# mnli BACKEND: seven packed rows hold about 32 examples.
mnli() {
  finetune "mnli_$1" "$1" mnli --gin.BATCH_SIZE=7 --gin.INPUT_LENGTH=256 --gin.TARGET_LENGTH=32 \
    --gin.MAX_DECODE_LENGTH=8 "--gin.EVAL_SPLIT=validation_matched[:1000]"
  evaluate "mnli_$1_full" "$1" mnli "$RUNS/mnli_$1" "${MNLI_LENGTHS[@]}" --gin.MAX_DECODE_LENGTH=8
}

# lora: then the same steps in transformers with PEFT, whose loss is a mean over tokens and whose dropout would differ.
lora() {
  finetune mnli_lora plain mnli --gin.LORA_RANK=8 --gin.LORA_ALPHA=32 --gin.LORA_TARGETS=all-linear \
    --gin.LEARNING_RATE=2e-3 --gin.SCHEDULE=linear --gin.TRAIN_STEPS=80 --gin.DROPOUT_RATE=0.0 --gin.Z_LOSS=0.0 \
    --gin.BATCH_SIZE=4 --gin.INPUT_LENGTH=224 --gin.TARGET_LENGTH=24 --gin.MAX_DECODE_LENGTH=8 \
    --gin.LOSS_NORMALIZING_FACTOR=NUM_REAL_TARGET_TOKENS --gin.EVAL_STEPS=0 --gin.EVAL_BEFORE_TRAINING=False \
    "--gin.EVAL_SPLIT=validation_matched[:1000]"
  keep mnli_lora/against_peft.json "$PYTHON" baselines/against_peft.py "$RUNS/mnli_lora"
}

# kernels fused|xla: pre-trains a model that is small enough for the kernels' interpreter, with a head that they take.
kernels() {
  local fused=False
  [[ $1 == xla ]] || fused=True
  launch train "kernels_$1" xla_fp8 span_corruption text \
    --gin_file=gin_configs/models/t5_1_1/tiny.gin --gin_file=gin_configs/runs/pretrain.gin \
    --gin.T5Config.num_{en,de}coder_layers=1 --gin.T5Config.{num_heads=1,head_dim=64} "--gin.FUSED_KERNELS=$fused" \
    --gin.DTYPE=bfloat16 --gin.DROPOUT_RATE=0.1 --gin.RANDOM_SEED=0 --gin.STATS_PERIOD=10 \
    --gin.EVAL_PERIOD=50 --gin.EVAL_STEPS=25 --gin.EVAL_BEFORE_TRAINING=True \
    --gin.TRAIN_STEPS=100 --gin.BATCH_SIZE=4 --gin.INPUT_LENGTH=64 --gin.TARGET_LENGTH=16 \
    --gin.LEARNING_RATE=3e-3 --gin.WARMUP_STEPS=20
}

# with_loss FOLDER DATA_FOLDER GIN_FLAGS...
with_loss() {
  launch train "$1" plain text_to_text "$2" \
    --gin_file=gin_configs/models/from_checkpoint.gin --gin_file=gin_configs/runs/finetune.gin \
    --gin.INITIAL_CHECKPOINT_PATH=google/flan-t5-small --gin.RANDOM_SEED=0 --gin.STATS_PERIOD=5 "${@:3}"
}

# student alone|distilled: four of each stack's eight layers, on SQuAD.
student() {
  local teacher=()
  [[ $1 == alone ]] || teacher=(--gin.LOSS=distillation --gin.TEACHER_CHECKPOINT_PATH=google/flan-t5-small)
  with_loss "student_$1" squad --gin.INITIAL_LAYERS=4 --gin.TRAIN_STEPS=40 --gin.Z_LOSS=0.0 \
    "--gin.TEMPLATE='question: {question} context: {context}'" "--gin.COLUMNS={'targets': 'answers.text.0'}" \
    --gin.BATCH_SIZE=4 --gin.INPUT_LENGTH=512 --gin.TARGET_LENGTH=32 --gin.EVAL_PERIOD=40 --gin.EVAL_STEPS=20 \
    --gin.train_script.train.infer_eval_dataset_cfg=None "${teacher[@]}"
}

# derived FOLDER preferences|candidates GIN_FLAGS...: evaluates before and after.
derived() {
  run "$PYTHON" baselines/derive.py "$2" "$DATA" "$RUNS/derived/$2"
  DATA=$RUNS/derived with_loss "$1" "$2" "--gin.LOSS=$1" --gin.EVAL_BEFORE_TRAINING=True "${@:3}"
}

# against_transformers FOLDER TASK
against_transformers() {
  keep "$1/against_transformers.json" "$PYTHON" baselines/against_transformers.py "$2" "$RUNS/$1" "${DATA%/data}"
}

reproduce() {
  case $1 in
    pretrain_*) pretrain "${1#pretrain_}" ;;
    mnli_lora) lora ;;
    mnli_*) mnli "${1#mnli_}" ;;
    kernels_*) kernels "${1#kernels_}" ;;
    student_*) student "${1#student_}" ;;
    dpo)
      derived dpo preferences --gin.TRAIN_STEPS=40 --gin.BATCH_SIZE=6 --gin.INPUT_LENGTH=256 --gin.TARGET_LENGTH=24 \
        --gin.EVAL_PERIOD=40 "--gin.EVAL_SPLIT=validation[:400]" ;;
    ranking)
      derived ranking candidates --gin.TRAIN_STEPS=20 --gin.BATCH_SIZE=6 --gin.INPUT_LENGTH=704 --gin.TARGET_LENGTH=8 \
        --gin.EVAL_PERIOD=20 --gin.EVAL_STEPS=0 --gin.EVALUATOR_NUM_EXAMPLES=80 ;;
    squad_finetune)
      finetune "$1" plain squad --gin.BATCH_SIZE=4 --gin.TRAIN_STEPS=50 "${SQUAD_LENGTHS[@]}" \
        "--gin.EVAL_SPLIT=validation[:500]" ;;
    t5_small_mnli_*)
      evaluate "$1" plain mnli google-t5/t5-small "${GREEDY_FLOAT32[@]}" --gin.MAX_DECODE_LENGTH=8 \
        "${MNLI_LENGTHS[@]}" "--gin.EVAL_SPLIT=validation_${1#t5_small_mnli_}"
      [[ $1 == *mismatched ]] || against_transformers "$1" mnli ;;
    t5_small_squad)
      evaluate "$1" plain squad google-t5/t5-small "${GREEDY_FLOAT32[@]}" --gin.MAX_DECODE_LENGTH=64 "${SQUAD_LENGTHS[@]}"
      against_transformers "$1" squad ;;
  esac
}

fail() {
  echo "Error: $1" >&2
  exit 2
}

check_machine() {
  [[ -d $DATA ]] || fail "there is no folder $DATA. Point T5X_TE_TEST_DATA at the folder that holds data/."
  command -v "$PYTHON" >/dev/null || fail "there is no $PYTHON. Run 'make demo' to create it, or set PYTHON."
  if [[ ${CHOSEN[*]} == *te_fp8* ]] && ! command -v "$TE_PYTHON" >/dev/null; then
    fail "there is no $TE_PYTHON. Run 'make test-gpu-toolchain' to create it, or set TE_PYTHON."
  fi
}

CHOSEN=() EXTRA_FLAGS=() DRY_RUN=0
for argument in "$@"; do
  case $argument in
    -h | --help) usage && exit ;;
    --dry[_-]run) DRY_RUN=1 ;;
    --*) EXTRA_FLAGS+=("$argument") ;;
    all) CHOSEN+=("${NAMES[@]}") ;;
    *)
      printf '%s\n' "${NAMES[@]}" | grep -xF -- "$argument" >/dev/null ||
        fail "there is no baseline '$argument'. The names: ${NAMES[*]}."
      CHOSEN+=("$argument") ;;
  esac
done
((${#CHOSEN[@]})) || { usage >&2 && exit 2; }
((DRY_RUN)) || check_machine
for name in "${CHOSEN[@]}"; do reproduce "$name"; done
