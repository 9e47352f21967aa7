"""AdamW, nanoT5's AdamWScale, Adafactor and optax chains behind one interface, which users' own optimizers follow."""

import abc
import dataclasses
from typing import Any, Protocol, runtime_checkable

import jax
import jax.numpy as jnp
import optax

from t5x_te.errors import UserError, require_choice, require_count, require_number
from t5x_te.training.schedules import Schedule


@runtime_checkable
class Optimizer(Protocol):
    """What a run asks of `OPTIMIZER`. A subclass need define only `transformation`."""

    @abc.abstractmethod
    def transformation(self, rate: jax.Array | float) -> optax.GradientTransformation:
        """The update at one step, at the learning rate that the run's schedule gives for it."""

    def applied_rate(self, rate: jax.Array | float, step: jax.Array, state: optax.OptState) -> jax.Array | None:
        """The learning rate that reaches the weights when the schedule gives `rate`; None if it is not known."""
        return jnp.asarray(rate, jnp.float32)


def require_update_settings(optimizer: str, weight_decay: float, clip_norm: float | None, moment_dtype: str) -> None:
    require_number(f"{optimizer}.weight_decay", weight_decay)
    if clip_norm is not None:
        require_number(f"{optimizer}.clip_norm", clip_norm, minimum=1e-30)
    require_choice(f"{optimizer}.moment_dtype", moment_dtype, ("float32", "bfloat16"))


def clipping(limit: float | None) -> optax.GradientTransformation:
    """As `optax.clip_by_global_norm`, whose division of every gradient XLA stores in full instead of fusing it.

    The step passes `norm_of`, which knows the norm that it has already computed.
    """
    if limit is None:
        return optax.identity()

    def update(grads: Any, state: Any, params: Any = None, *, norm_of: Any = optax.tree.norm, **_: Any) -> Any:
        return optax.tree.scale(limit / jnp.maximum(norm_of(grads), limit), grads), state

    return optax.GradientTransformationExtraArgs(optax.init_empty_state, update)


@dataclasses.dataclass(frozen=True)
class AdamW(Optimizer):
    """Global-norm clipping, then AdamW with decay on every weight.

    `moment_dtype="bfloat16"` halves the optimizer's memory.
    """

    b1: float = 0.9
    b2: float = 0.999
    eps: float = 1e-8
    weight_decay: float = 0.01
    clip_norm: float | None = 1.0
    moment_dtype: str = "float32"

    def __post_init__(self) -> None:
        require_number("AdamW.b1", self.b1, below=1)
        require_number("AdamW.b2", self.b2, below=1)
        require_number("AdamW.eps", self.eps)
        require_update_settings("AdamW", self.weight_decay, self.clip_norm, self.moment_dtype)

    def transformation(self, rate: jax.Array | float) -> optax.GradientTransformation:
        adam = self._adam()
        return optax.chain(
            clipping(self.clip_norm),
            _with_bfloat16_moments(adam) if self.moment_dtype == "bfloat16" else adam,
            optax.add_decayed_weights(self.weight_decay),
            optax.scale(-rate),
        )

    def _adam(self) -> optax.GradientTransformation:
        return optax.scale_by_adam(self.b1, self.b2, self.eps)


@dataclasses.dataclass(frozen=True)
class AdamWScale(AdamW):
    """nanoT5's optimizer: AdamW whose step is relative to each parameter's root mean square, as Adafactor's is."""

    eps: float = 1e-6
    weight_decay: float = 0.0
    min_scale: float = 1e-3

    def __post_init__(self) -> None:
        super().__post_init__()
        require_number("AdamWScale.min_scale", self.min_scale, minimum=1e-30)

    def _adam(self) -> optax.GradientTransformation:
        def update(grads: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
            # nanoT5 adds `eps` before it corrects the second moment's bias, and optax after.
            eps = self.eps / jnp.sqrt(1 - self.b2 ** (state.count + 1))
            updates, state = optax.scale_by_adam(self.b1, self.b2, eps).update(grads, state)
            return optax.scale_by_param_block_rms(self.min_scale).update(updates, optax.EmptyState(), params)[0], state

        return optax.GradientTransformation(super()._adam().init, update)


def _with_bfloat16_moments(adam: optax.GradientTransformation) -> optax.GradientTransformation:
    """Computes in float32 and stores in bfloat16.

    A step moves the second moment by 0.1%, less than bfloat16's spacing, so rounding to nearest would freeze it.
    It is rounded up or down with a probability that keeps its expected value.
    """

    def cast(state: Any, dtype: Any) -> Any:
        return state._replace(mu=optax.tree.cast(state.mu, dtype), nu=optax.tree.cast(state.nu, dtype))

    def update(grads: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        updates, new = adam.update(grads, cast(state, jnp.float32), params)
        nu = jax.tree.map(lambda value: _round_without_bias(value, new.count), new.nu)
        return updates, cast(new._replace(nu=nu), jnp.bfloat16)

    return optax.GradientTransformation(lambda params: cast(adam.init(params), jnp.bfloat16), update)


def _round_without_bias(value: jax.Array, count: jax.Array) -> jax.Array:
    # The golden-ratio sequence covers the 16 dropped bits evenly over the steps, at no cost in random numbers.
    dither = (count.astype(jnp.uint32) * jnp.uint32(0x9E3779B9)) >> 16
    bits = jax.lax.bitcast_convert_type(value, jnp.uint32)
    return jax.lax.bitcast_convert_type((bits + dither) & jnp.uint32(0xFFFF0000), jnp.float32)


@dataclasses.dataclass(frozen=True)
class Adafactor(Optimizer):
    """Adafactor with the arguments and defaults of T5X's `adafactor.Adafactor`."""

    factored: bool = True
    multiply_by_parameter_scale: bool = True
    beta1: float | None = None
    decay_rate: float = 0.8
    step_offset: int = 0
    clipping_threshold: float | None = 1.0
    weight_decay_rate: float | None = None
    weight_decay_rate_lr_exponent: float | None = None
    min_dim_size_to_factor: int = 128
    epsilon1: float = 1e-30
    epsilon2: float = 1e-3
    global_norm_clip_threshold: float | None = None

    def __post_init__(self) -> None:
        for name in ("decay_rate", "epsilon1", "epsilon2"):
            require_number(f"Adafactor.{name}", getattr(self, name))
        for name in ("beta1", "clipping_threshold", "weight_decay_rate", "global_norm_clip_threshold"):
            if getattr(self, name) is not None:
                require_number(f"Adafactor.{name}", getattr(self, name))
        require_count("Adafactor.step_offset", self.step_offset, minimum=0)
        require_count("Adafactor.min_dim_size_to_factor", self.min_dim_size_to_factor)

    def transformation(self, rate: jax.Array | float) -> optax.GradientTransformation:
        nothing = optax.identity()
        exponent = self.weight_decay_rate_lr_exponent or 0
        decay = (self.weight_decay_rate or (1.0 if exponent else 0.0)) * rate**exponent
        return optax.chain(
            clipping(self.global_norm_clip_threshold),
            self._scale_by_second_moment(),
            nothing if self.clipping_threshold is None else optax.clip_by_block_rms(self.clipping_threshold),
            optax.scale(rate),
            optax.scale_by_param_block_rms(self.epsilon2) if self.multiply_by_parameter_scale else nothing,
            nothing if self.beta1 is None else optax.ema(self.beta1, debias=False),
            optax.add_decayed_weights(decay) if self.weight_decay_rate or exponent else nothing,
            optax.scale(-1),
        )

    def _scale_by_second_moment(self) -> optax.GradientTransformation:
        settings = self.decay_rate, self.step_offset, self.min_dim_size_to_factor, self.epsilon1
        scale = optax.scale_by_factored_rms(bool(self.factored), *settings, decay_rate_fn=_second_moment_decay)

        def init(params: Any) -> Any:  # A fresh state starts its decay from the beginning, whatever the offset.
            return scale.init(params)._replace(count=jnp.int32(self.step_offset))  # type: ignore[union-attr]

        return optax.GradientTransformation(init, scale.update)


def _second_moment_decay(count: Any, exponent: Any) -> jax.Array:
    # A restored count below the step offset would otherwise raise a negative number to a fractional power.
    return 1.0 - (jnp.maximum(count, 0) + 1.0) ** -exponent


def require_fit_for_new_adapters(optimizer: Optimizer) -> None:
    """Refuses an optimizer whose step is relative to a weight's size, as one factor of an adapter starts at zero."""
    if isinstance(optimizer, AdamWScale) or (
        isinstance(optimizer, Adafactor) and optimizer.multiply_by_parameter_scale
    ):
        raise UserError(
            f"{type(optimizer).__name__}'s steps are relative to each weight's size, so it cannot move LoRA's "
            "adapters, which start at zero. Set OPTIMIZER=@optimizers.AdamW(), whose state is small under LoRA."
        )


@dataclasses.dataclass(frozen=True)
class OptaxChain:
    """An optax transformation that carries its own learning rate. As in T5X, the run's schedule does not reach it.

    Attributes:
      learning_rate: The number or optax schedule inside `chain`, for the log; None if it is not known.
    """

    chain: optax.GradientTransformation
    learning_rate: float | Schedule | None = None

    def transformation(self, rate: jax.Array | float) -> optax.GradientTransformation:
        return self.chain

    def applied_rate(self, rate: jax.Array | float, step: jax.Array, state: optax.OptState) -> jax.Array | None:
        if not callable(self.learning_rate):
            return None if self.learning_rate is None else jnp.float32(self.learning_rate)
        # An optax schedule reads the chain's own count, which a reset of the state restarts.
        counts = optax.tree.get_all_with_path(state, "count")
        return jnp.asarray(self.learning_rate(counts[-1][1] if counts else step), jnp.float32)
