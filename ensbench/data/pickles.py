"""Parse a pickle without importing or calling any global that it names."""

import pickle
from collections.abc import Callable, Iterable
from typing import IO, Any, ClassVar, Self


class PickledObject:
    """The record of a call that a pickle requests: its arguments, and the state and items assigned to the result.

    Each global of the pickle becomes a subclass whose `name` is the global's qualified name.
    """

    name: ClassVar[str]
    arguments: tuple[Any, ...]
    state: Any
    dict_items: list[tuple[Any, Any]]
    list_items: list[Any]

    def __new__(cls, *arguments: Any, **_: Any) -> Self:  # the NEWOBJ opcode does not call `__init__`
        record = super().__new__(cls)
        record.arguments, record.state, record.dict_items, record.list_items = arguments, None, [], []
        return record

    def __call__(self, *arguments: Any) -> Self:
        """A pickle can call the result of a call, such as a bound method."""
        return type(self)(*arguments)

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.dict_items.append((key, value))

    def extend(self, values: Iterable[Any]) -> None:
        self.list_items.extend(values)

    def __repr__(self) -> str:
        return f"<pickled {self.name}>"


class _AttributeLookup(PickledObject):
    """Before protocol 4, a nested class is pickled as `getattr(Outer, "Inner")`, and NEWOBJ requires a type."""

    name = "builtins.getattr"

    def __new__(cls, *arguments: Any) -> Any:
        match arguments:
            case type() as owner, str(attribute) if issubclass(owner, PickledObject):
                return _create_record_type(f"{owner.name}.{attribute}")
        return super().__new__(cls, *arguments)


def _create_record_type(name: str) -> type[PickledObject]:
    return type("PickledObject", (PickledObject,), {"name": name})


class _RecordingUnpickler(pickle.Unpickler):
    def __init__(self, file: IO[bytes], resolve_id: Callable[[Any], Any] | None) -> None:
        super().__init__(file, encoding="latin1")  # lossless for the binary strings of Python 2
        self.resolve_id = resolve_id
        self.record_types: dict[str, type[PickledObject]] = {_AttributeLookup.name: _AttributeLookup}

    def find_class(self, module: str, name: str) -> type[PickledObject]:
        qualified_name = f"{'builtins' if module == '__builtin__' else module}.{name}"
        if qualified_name not in self.record_types:
            self.record_types[qualified_name] = _create_record_type(qualified_name)
        return self.record_types[qualified_name]

    def persistent_load(self, persistent_id: Any) -> Any:
        if self.resolve_id is None:
            raise pickle.UnpicklingError("unexpected persistent id outside the content pickle")
        return self.resolve_id(persistent_id)


def parse_pickle(file: IO[bytes], resolve_id: Callable[[Any], Any] | None = None) -> Any:
    """Parse the next pickle of `file` into built-in values, `PickledObject` records and results of `resolve_id`."""
    offset = file.tell()
    try:
        return _RecordingUnpickler(file, resolve_id).load()
    except Exception as error:  # a damaged pickle raises almost any type
        detail = str(error) or type(error).__name__
        raise ValueError(f"the pickle at byte {offset} is truncated or damaged: {detail}") from error
