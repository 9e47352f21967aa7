"""Our training step and prediction in transformers on PyTorch. Imports no JAX, which would add to its memory."""

import functools
import gc
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from t5x_te.benchmarks.harness import queued_seconds, seconds_of
from t5x_te.parallel.workers import pause_the_others


def transformers_step(arch: Mapping[str, Any], parameters: int, shape: tuple[int, int, int]) -> Callable[[], object]:
    """The `train` suite's, in float32 on a CPU. `shape` is (rows, input length, target length)."""
    import torch

    model = _model(arch, parameters, dropout_rate=0.1)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, weight_decay=0.01)
    inputs, targets = (torch.randint(2, arch["vocab_size"], (shape[0], length)) for length in shape[1:])

    def step() -> None:
        model(inputs, labels=targets, use_cache=False).loss.backward()
        _update(model, optimizer)

    return step


def time_compiled(
    arch: Mapping[str, Any], parameters: int, shape: list[int], dropout_rate: float, on_gpu: bool, repeats: int
) -> dict[str, Any]:
    """The `gpu` suite's, in a worker: bfloat16 matmuls on float32 weights, `torch.compile` and fused AdamW."""
    import torch
    import transformers

    device = _device(on_gpu)
    with torch.device(device):
        model = _model(arch, parameters, dropout_rate)
    # Blocks of a kind share one program. The model as a whole would compile for longer than the suite runs.
    torch._dynamo.config.fail_on_recompile_limit_hit = True  # It would otherwise run blocks uncompiled, in silence.
    for block in (*model.encoder.block, *model.decoder.block):
        block.compile(dynamic=False)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, weight_decay=0.01, fused=True)
    rows, warnings = shape[0], []
    while (timed := _time_if_it_fits(model, optimizer, device, rows, shape[1:], repeats)) is None:
        if rows == 1:
            raise MemoryError("not even one row fits")
        warnings.append(f"{rows} rows did not fit.")
        rows //= 2
        optimizer.zero_grad()
        torch.compiler.reset()  # The programs of each shape count towards that limit.
        gc.collect()
        torch.cuda.empty_cache()
    how = (
        f"transformers {transformers.__version__}, PyTorch {torch.__version__}, bf16 autocast, each block compiled, "
        f"{model.config._attn_implementation} attention"
    )
    peak = torch.cuda.max_memory_allocated() if on_gpu else None
    return timed | {"rows": rows, "gpus": 1, "bytes": peak, "how": how, "warnings": warnings}


def time_generate(
    arch: Mapping[str, Any], parameters: int, shape: list[int], beam_counts: Sequence[int], on_gpu: bool, repeats: int
) -> dict[str, Any]:
    """As `gpu_predict.time_prediction`, with bfloat16 weights. `shape` is (inputs, their length, new tokens)."""
    import torch
    import transformers

    inputs, input_length, new_tokens = shape
    with torch.device(_device(on_gpu)):
        model = _model(arch, parameters, dropout_rate=0.0).to(torch.bfloat16).eval()
        tokens = torch.randint(2, arch["vocab_size"], (inputs, input_length))

    @torch.inference_mode()
    def generate(beams: int) -> Any:
        lengths = {"min_new_tokens": new_tokens, "max_new_tokens": new_tokens}
        return model.generate(tokens, attention_mask=torch.ones_like(tokens), num_beams=beams, **lengths).cpu()

    seconds = {}
    for beams in beam_counts:
        if generate(beams).shape[1] != 1 + new_tokens:  # This call warms up.
            raise RuntimeError("a prediction ended early")
        seconds[str(beams)] = [seconds_of(functools.partial(generate, beams)) for _ in range(repeats)]
    how = f"transformers {transformers.__version__}, not compiled, {model.config._attn_implementation} attention"
    return {"inputs": inputs, "seconds_by_beams": seconds, "how": how}


def _device(on_gpu: bool) -> str:
    import torch

    if on_gpu and not torch.cuda.is_available():
        raise RuntimeError(f"PyTorch {torch.__version__} sees no GPU")
    return "cuda" if on_gpu else "cpu"


def _time_if_it_fits(
    model: Any, optimizer: Any, device: str, rows: int, lengths: list[int], repeats: int
) -> dict[str, Any] | None:
    import torch

    inputs, targets = (torch.randint(2, model.config.vocab_size, (rows, n), device=device) for n in lengths)
    losses = []

    def queue_step() -> Callable[[], object]:
        with torch.autocast(device, torch.bfloat16):
            loss = model(inputs, labels=targets, use_cache=False).loss
        loss.backward()
        _update(model, optimizer)
        losses.append(loss.detach())
        if device == "cpu":
            return lambda: None
        done = torch.cuda.Event()  # Reading the loss would also wait for the step that is queued after it.
        done.record()
        return done.synchronize

    try:
        for _ in range(2):  # The first compiles, and the second is the first with the optimizer's state in memory.
            queue_step()()
    except torch.OutOfMemoryError:
        return None
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
    pause_the_others()
    seconds = queued_seconds(queue_step, repeats)
    if not math.isfinite(losses[-1]):
        raise FloatingPointError("the loss is not finite")
    return {"seconds": seconds, "losses": [float(losses[0]), float(losses[-1])]}


def _update(model: Any, optimizer: Any) -> None:
    import torch

    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()


def _model(arch: Mapping[str, Any], parameters: int, dropout_rate: float) -> Any:
    import torch
    import transformers

    config = transformers.T5Config.from_dict(
        {
            "vocab_size": arch["vocab_size"],
            "d_model": arch["emb_dim"],
            "d_kv": arch["head_dim"],
            "d_ff": arch["mlp_dim"],
            "num_layers": arch["num_encoder_layers"],
            "num_decoder_layers": arch["num_decoder_layers"],
            "num_heads": arch["num_heads"],
            "feed_forward_proj": "gated-gelu",
            "dropout_rate": dropout_rate,
            "tie_word_embeddings": False,
            "decoder_start_token_id": 0,
        }
    )
    model: Any = transformers.T5ForConditionalGeneration(config)
    # transformers 5 ties the output matrix of a new model whatever the config says.
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.detach() * arch["emb_dim"] ** -0.5)
    if (built := sum(weight.numel() for weight in model.parameters())) != parameters:
        raise RuntimeError(f"transformers built a model of {built:,} parameters, not {parameters:,}")
    return model.train()
