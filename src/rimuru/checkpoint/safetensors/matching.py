"""Checks a checkpoint's tensors against those that its config calls for."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

from rimuru.checkpoint.faults import list_faults
from rimuru.checkpoint.safetensors.headers import StoredTensor
from rimuru.checkpoint.safetensors.packing import Wanted
from rimuru.errors import StartupError


def require_match(wanted: Iterable[Wanted], stored: Mapping[str, StoredTensor], family: str) -> None:
    expected = {tensor.name: tensor for tensor in wanted}
    faults: dict[str, list[str]] = defaultdict(list)
    faults["missing"] = [repr(name) for name in expected if name not in stored]
    faults["unexpected"] = [repr(name) for name in stored if name not in expected]
    for name, shape, types in expected.values():
        if (found := stored.get(name)) is None:
            continue
        if found.shape != shape:
            faults["of the wrong shape"].append(f"{name!r} is {list(found.shape)} instead of {list(shape)}")
        if found.dtype not in types:
            faults[f"of a type other than {', '.join(types)}"].append(f"{name!r} is {found.dtype!r}")
    if any(faults.values()):
        raise StartupError(
            f"the checkpoint's {len(stored)} tensors do not match the {len(expected)} that its config.json "
            f"({family}) calls for:\n{list_faults(faults)}\n"
            "Use a complete checkpoint, with the config.json that was saved with it."
        )
