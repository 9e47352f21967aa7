"""Makes a shallower model of some of a checkpoint's layers, as a student starts from its teacher's."""

import dataclasses
import re
from collections.abc import Mapping, Sequence

import numpy as np

from t5x_te.checkpoints.adapters import merged
from t5x_te.checkpoints.source import Checkpoint
from t5x_te.errors import UserError

# A number of evenly spaced layers or a list of layers, for both stacks or for each by its name.
LayerChoice = int | Sequence[int] | Mapping[str, int | Sequence[int]]

_STACKS = ("encoder", "decoder")
_IN_A_LAYER = re.compile(r"(encoder|decoder)/layers_(\d+)/(.*)")


def with_layers(checkpoint: Checkpoint, choice: LayerChoice) -> Checkpoint:
    """The checkpoint's weights with only the chosen layers, and with any adapters merged."""
    by_stack = choice if isinstance(choice, Mapping) else dict.fromkeys(_STACKS, choice)
    if not by_stack or by_stack.keys() - set(_STACKS):
        raise UserError(f"INITIAL_LAYERS is {choice!r}, but its keys can only be 'encoder' and 'decoder'.")
    depths = {
        "encoder": checkpoint.architecture.num_encoder_layers,
        "decoder": checkpoint.architecture.num_decoder_layers,
    }
    kept = {stack: _chosen(by_stack.get(stack, depth), stack, depth) for stack, depth in depths.items()}
    checkpoint = merged(checkpoint)
    stored = {}
    for name, tensor in checkpoint.params.items():
        match = _IN_A_LAYER.fullmatch(name)
        if match is None:
            stored[f"params/{name}"] = tensor
            continue
        stack, layer, rest = match.groups()
        if int(layer) in kept[stack]:
            stored[f"params/{stack}/layers_{kept[stack].index(int(layer))}/{rest}"] = tensor
    architecture = dataclasses.replace(
        checkpoint.architecture, num_encoder_layers=len(kept["encoder"]), num_decoder_layers=len(kept["decoder"])
    )
    return dataclasses.replace(checkpoint, architecture=architecture, stored=stored)


def _chosen(choice: object, stack: str, depth: int) -> list[int]:
    """Evenly spaced layers begin with the first and end with the last."""
    if type(choice) is int and 1 <= choice <= depth:
        return np.linspace(0, depth - 1, choice).round().astype(int).tolist()
    is_list = isinstance(choice, list | tuple) and all(type(layer) is int and 0 <= layer < depth for layer in choice)
    if is_list and isinstance(choice, list | tuple) and 0 < len(choice) == len(set(choice)):
        return list(choice)
    raise UserError(
        f"INITIAL_LAYERS asks for {choice!r} of the {stack}, which has {depth} layers. Give how many to keep, or a "
        f"list of different layers from 0 to {depth - 1}."
    )
