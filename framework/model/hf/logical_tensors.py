"""The tensors that a model has in Hugging Face's layout, however Megatron fuses them and the ranks shard them."""

from typing import NamedTuple

from framework.model.spec.parameter_index import ParameterIndex


class LogicalTensor(NamedTuple):
    """One tensor, such as a `q_proj`. A tied head is the embedding, and each expert has tensors of its own."""

    name: str
    parameter: str
    """The global name of the parameter that holds it."""


def logical_tensors(param_index: ParameterIndex) -> list[LogicalTensor]:
    """Lists the tensors that the optimizer trains, in model order. Ranks refer to them by their index in this list."""
    return [
        LogicalTensor(name, parameter)
        for parameter, spec in param_index.items()
        if spec.has_gradient
        for name in param_index.tensor_names(parameter)
    ]
