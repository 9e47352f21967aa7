"""Every built-in configurable, under the name by which config.gin and the messages call it."""

from collections.abc import Callable
from typing import Any

from t5x_te import tasks
from t5x_te.config.configurables import checkpoints, commands, decoding, evaluation, model, optimizers, seqio_objects
from t5x_te.config.configurables.datasets import dataset_config, shipped_path
from t5x_te.config.configurables.losses import LossChoice
from t5x_te.config.configurables.vocabularies import sentencepiece_vocabulary
from t5x_te.data.vocabulary import ByteVocabulary
from t5x_te.training.freezing import Tuning
from t5x_te.training.muon import Muon
from t5x_te.training.optimizers import Adafactor, AdamW, AdamWScale
from t5x_te.training.schedules import FactorSchedule

# Called with no reference in the config.
IMPLICIT_CALLS = (decoding.PREDICT_METHOD,)

CONFIGURABLES: dict[str, Callable[..., Any]] = {
    "train_script.train": commands.train,
    "eval_script.evaluate": commands.evaluate,
    "infer_script.infer": commands.infer,
    "infer_script.create_task_from_tfexample_file": seqio_objects.create_task_from_tfexample_file,
    "infer_script.write_inferences_to_file": commands.write_inferences_to_file,
    "checkpoints.Checkpointer": checkpoints.checkpointer,
    "checkpoints.SaveBestCheckpointer": checkpoints.save_best_checkpointer,
    "network.T5Config": model.t5_config,
    "network.Transformer": model.transformer,
    "models.EncoderDecoderModel": model.encoder_decoder_model,
    decoding.PREDICT_METHOD: decoding.predict_batch_with_aux,
    "models.get_input_vocabulary": seqio_objects.get_input_vocabulary,
    "models.get_output_vocabulary": seqio_objects.get_output_vocabulary,
    "decoding.automatic": decoding.automatic,
    "decoding.beam_search": decoding.beam_search,
    "decoding.temperature_sample": decoding.temperature_sample,
    "te_helper.TransformerEngineConfig": model.transformer_engine_config,
    "partitioning.PjitPartitioner": model.pjit_partitioner,
    "partitioning.standard_logical_axis_rules": model.AxisRules,
    "adafactor.Adafactor": Adafactor,
    "optimizers.AdamW": AdamW,
    "optimizers.AdamWScale": AdamWScale,
    "optimizers.Muon": Muon,
    "optimizers.chain": optimizers.chain,
    "trainer.Trainer": optimizers.Trainer,
    "trainer.Tuning": Tuning,
    "trainer.LossChoice": LossChoice,
    "trainer.MetricWatch": evaluation.metric_watch,
    "trainer.EarlyStoppingAction": evaluation.early_stopping_action,
    "trainer.TerminateOnNanAction": evaluation.TerminateOnNanAction,
    "utils.create_learning_rate_scheduler": FactorSchedule,
    "utils.DatasetConfig": dataset_config,
    "utils.CheckpointConfig": checkpoints.CheckpointConfig,
    "utils.SaveCheckpointConfig": checkpoints.save_checkpoint_config,
    "utils.RestoreCheckpointConfig": checkpoints.RestoreCheckpointConfig,
    "seqio.SentencePieceVocabulary": sentencepiece_vocabulary,
    "seqio.ByteVocabulary": ByteVocabulary,
    "seqio.Evaluator": evaluation.Evaluator,
    "seqio.JSONLogger": evaluation.Logger,
    "seqio.PyLoggingLogger": evaluation.py_logging_logger,
    "seqio.TensorBoardLogger": evaluation.tensorboard_logger,
    "files.shipped": shipped_path,
    "tasks.SpanCorruption": tasks.SpanCorruption,
    "tasks.Mnli": tasks.Mnli,
    "tasks.Squad": tasks.Squad,
    "tasks.TextToText": tasks.TextToText,
    "tasks.CustomTask": tasks.CustomTask,
    "tasks.Synthetic": tasks.Synthetic,
    "tasks.Mixture": tasks.Mixture,
    "tasks.SeqioTask": tasks.SeqioTask,
}
