"""The back end, once its hooks are known to fit the installed vLLM. vLLM imports this only when asked for `CUSTOM`.

vLLM changes these hooks between releases, and a mismatch would otherwise show as a crash in the first request.
"""

import dataclasses
import inspect
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from latentkv.integrations.vllm import private

_ABSENT_FROM_OLDEST = {"reserve_workspace"}


def load() -> Any:
    """The back end's class, or an ImportError that names the releases that work."""
    module = private.load("backend")
    if found := list(_mismatches(module)):
        raise private.unsupported(found)
    return module.LatentKVBackend


def _mismatches(module: ModuleType) -> Iterator[str]:
    for ours in (module.LatentKVBackend, module.LatentKVMetadataBuilder, module.LatentKVImpl):
        yield from (f"it needs a new hook, {name}" for name in sorted(ours.__abstractmethods__))
        for name in vars(ours):
            if name == "__init__" or not name.startswith("__"):
                yield from _mismatch(ours, name)
    fields = [field.name for field in dataclasses.fields(module.MLACommonDecodeMetadata) if _is_required(field)]
    if sorted(fields) != ["block_table", "dcp_tot_seq_lens", "seq_lens"]:
        yield f"its MLACommonDecodeMetadata needs {', '.join(fields)}"


def _is_required(field: dataclasses.Field[Any]) -> bool:
    return field.default is dataclasses.MISSING and field.default_factory is dataclasses.MISSING


def _mismatch(ours: type, name: str) -> Iterator[str]:
    owners = [base for base in ours.__mro__[1:-1] if name in vars(base)]
    if not owners:
        if name not in _ABSENT_FROM_OLDEST:
            yield f"it has no {name}"
    elif inspect.isroutine(getattr(ours, name)):
        # The first class to declare a hook says how vLLM calls it.
        theirs = list(inspect.signature(getattr(owners[-1], name)).parameters)
        if not _takes(inspect.signature(getattr(ours, name)), theirs):
            yield f"its {name} takes ({', '.join(theirs)})"


def _takes(hook: inspect.Signature, names: list[str]) -> bool:
    """Whether `hook` can be given these arguments. One that takes any keyword is only ever called with keywords."""
    parameters = list(hook.parameters.values())
    if parameters and parameters[-1].kind is inspect.Parameter.VAR_KEYWORD:
        return all(parameter.name in names for parameter in parameters[:-1])
    shared, extra = parameters[: len(names)], parameters[len(names) :]
    return [each.name for each in shared] == names and all(each.default is not each.empty for each in extra)


LatentKVBackend = load()
