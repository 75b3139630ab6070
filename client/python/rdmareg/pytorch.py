"""Moves a PyTorch module's tensors into a name and back, with what a state dict leaves out.

    client.publish("model", rdmareg.pytorch.tensors(module))

    with torch.device("meta"):
        module = Module()
    rdmareg.pytorch.assign(module, client.attach("model"))
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from ._errors import Error

__all__ = ["assign", "tensors"]


class _Slot(NamedTuple):
    key: str
    owner: Any
    attribute: str
    tensor: Any


def _slots(module: Any) -> Iterator[_Slot]:
    import torch

    for path, owner in module.named_modules(remove_duplicate=False):
        for attribute, value in (
            *owner.named_parameters(recurse=False, remove_duplicate=False),
            *owner.named_buffers(recurse=False, remove_duplicate=False),
            *vars(owner).items(),
        ):
            if isinstance(value, torch.Tensor):
                yield _Slot(f"{path}.{attribute}" if path else attribute, owner, attribute, value)


def tensors(module: Any) -> dict[str, Any]:
    """Its parameters, all of its buffers, persistent or not, and attributes that are tensors."""
    return {slot.key: slot.tensor.detach() for slot in _slots(module)}


def _mismatch(what: str, keys: list[str], remedy: str) -> Error:
    more = f" and {len(keys) - 3} more" if len(keys) > 3 else ""
    return Error("mismatch", f"{what} {', '.join(map(repr, keys[:3]))}{more}; {remedy}")


def _match(slots: list[_Slot], state: Mapping[str, Any]) -> list[tuple[_Slot, Any]]:
    import torch

    if unknown := sorted(state.keys() - {slot.key for slot in slots}):
        raise _mismatch("the module has no place for", unknown, "build the one that they came from")
    # A checkpoint has only one of the keys that are tied.
    twins = {id(slot.tensor): state[slot.key] for slot in slots if slot.key in state}
    found = [(slot, state.get(slot.key, twins.get(id(slot.tensor)))) for slot in slots]
    if missing := [slot.key for slot, value in found if value is None and (
        slot.tensor.is_meta or isinstance(slot.tensor, torch.nn.Parameter)
    )]:
        raise _mismatch("the weights lack", missing, "publish rdmareg.pytorch.tensors(module), or "
                        "give the module these tensors first")
    found = [(slot, value) for slot, value in found if value is not None]
    if wrong := [slot.key for slot, value in found if not isinstance(value, torch.Tensor)]:
        raise _mismatch("there is no tensor for", wrong, "attach with framework='torch'")
    if wrong := [slot.key for slot, value in found if value.shape != slot.tensor.shape]:
        raise _mismatch("the module has another shape for", wrong, "check its configuration")
    return found


def assign(module: Any, state: Mapping[str, Any]) -> None:
    """Makes the module use these tensors, with no copy. If they do not fit, it is left as it was.

    Keys that have the same elements become one parameter, so tied weights stay tied.
    """
    import torch

    parameters: dict[object, Any] = {}
    for slot, value in _match(list(_slots(module)), state):
        if isinstance(slot.tensor, torch.nn.Parameter):
            # Empty tensors all have the address 0.
            elements = (value.data_ptr() or id(slot.tensor), value.dtype, value.shape,
                        value.stride())
            if elements not in parameters:
                trainable = value.is_floating_point() or value.is_complex()
                parameters[elements] = torch.nn.Parameter(
                    value, requires_grad=trainable and slot.tensor.requires_grad
                )
            value = parameters[elements]
        setattr(slot.owner, slot.attribute, value)
