"""The settings that XLA's GPU compiler and allocator get unless the user chose others.

XLA aborts on a flag it does not know, and drops flags between releases. So the list holds only long-lived flags whose
default is not what we want. The training step is compiled with more, on the versions of JAX that they are known for.
"""

import os
import sys

from t5x_te.parallel.streams import order_nccl_launches

Flags = dict[str, bool | int | str]

GPU_FLAGS: Flags = {
    # Runs collectives beside the computation that does not depend on them.
    "xla_gpu_enable_latency_hiding_scheduler": True,
    # Leaves GEMMs, FP8 ones included, to cuBLAS, and spares every new shape the tuning of Triton kernels.
    "xla_gpu_enable_triton_gemm": False,
}

TWO_STREAM_FLAGS: Flags = {
    # Gives the collectives within an NVLink domain a stream of their own. XLA then never has two collectives in flight
    # that share more than one GPU.
    "xla_gpu_collective_domain_assignment": "scale_up_fabric",
    # On an A100, the scheduler would otherwise hide a collective behind a few kernels, however long it takes.
    "xla_gpu_experimental_collective_start_as_early_as_possible": True,
    # A small all-reduce that started early would keep a layer's gradients waiting.
    "xla_gpu_disable_async_collectives": "ALLREDUCE",
}

# JAX's default is 0.75. What is left serves NCCL, cuDNN and the CUDA context.
MEMORY_FRACTION = 0.9


def apply_gpu_flags() -> None:
    """Adds our flags to XLA_FLAGS, except those already in it. Call before JAX starts a device."""
    if not {"XLA_PYTHON_CLIENT_MEM_FRACTION", "XLA_CLIENT_MEM_FRACTION"} & os.environ.keys():
        os.environ["XLA_PYTHON_CLIENT_MEM_FRACTION"] = str(MEMORY_FRACTION)
    order_nccl_launches()
    if options := compiler_options():
        ours = " ".join(f"--{name}={str(value).lower()}" for name, value in options.items())
        os.environ["XLA_FLAGS"] = f"{ours} {os.environ.get('XLA_FLAGS', '')}".strip()


def is_tuned_jax() -> bool:
    """Whether our kernels and the step's options have been compiled with this JAX's series."""
    import jax

    return (0, 11, 2) <= jax.__version_info__ < (0, 13)


def unsupported_jax_reason() -> str | None:
    """Why our kernels are off with this JAX, if they are."""
    import jax

    if is_tuned_jax():
        return None
    reason = f"our kernels need JAX 0.11.2 to 0.12, and this is {jax.__version__}"
    if sys.version_info < (3, 12):
        return f"{reason}; a newer JAX needs Python 3.12 or later"
    return reason


def step_options(
    layer_bytes: int, shards: int, scanned: bool, two_streams: bool = False, staged: bool = False
) -> Flags:
    """The compiler options for a training step on several GPUs, of which `shards` shard each layer.

    `two_streams` is only for a step that `model.layer_order` paces, and `staged` for one under `model.staged_order`.
    """
    # About a layer a collective: more could not start until later, and less would pay more latency. XLA counts the
    # bytes of the result.
    gradients = layer_bytes * 6 // 5 // shards
    flags: Flags = {
        "xla_gpu_all_gather_combine_threshold_bytes": 2 * layer_bytes,
        "xla_gpu_reduce_scatter_combine_threshold_bytes": gradients,
        "xla_gpu_all_reduce_combine_threshold_bytes": gradients,
    }
    if is_tuned_jax():
        # The scheduler overrates a collective's time, and would leave those that queue behind it nothing to hide in.
        flags["xla_gpu_experimental_parallel_collective_overlap_limit"] = 32
    if is_tuned_jax() and scanned:
        flags |= {"xla_gpu_pipeline_all_reduce": "COLLECTIVE_PIPELINING_MODE_ON"}
        flags |= {"xla_gpu_enable_dus_accumulator_zero_init_elimination": True}
    if is_tuned_jax() and two_streams:
        # The step itself keeps each layer's gradients apart, and a decoder layer's must fit.
        flags |= TWO_STREAM_FLAGS | {"xla_gpu_reduce_scatter_combine_threshold_bytes": 2 * gradients}
    if is_tuned_jax() and staged:
        flags |= {
            "xla_gpu_experimental_collective_start_as_early_as_possible": True,
            "xla_gpu_reduce_scatter_combine_threshold_bytes": 2 * gradients,
            "xla_gpu_all_reduce_combine_threshold_bytes": 2 * gradients,
            # That pass copies the arrays of a combined all-reduce into one buffer, and each out again in a kernel.
            "xla_disable_hlo_passes": "all-reduce-contiguous",
        }
    return compiler_options(flags)


def compiler_options(flags: Flags = GPU_FLAGS) -> Flags:
    """Our flags as options for `Lowered.compile`, except those in XLA_FLAGS, which options would override."""
    theirs = os.environ.get("XLA_FLAGS", "").split()
    if theirs and not theirs[0].startswith("-"):  # XLA then reads all its flags from the file of that name.
        return {}
    named = {flag.lstrip("-").partition("=")[0] for flag in theirs}
    return {name: value for name, value in flags.items() if name not in named}
