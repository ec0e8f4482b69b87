"""Command lines into options, with the flags of the chosen method, recipe or estimator added."""

from collections.abc import Sequence
from dataclasses import Field, field, fields, make_dataclass
from typing import Annotated, Any, get_origin, get_type_hints

import tyro
from tyro.constructors import PrimitiveConstructorSpec

from ensbench.errors import choose
from ensbench.options.base import Options

ANSWERS = {"yes": True, "no": False, "True": True, "False": False, "1": True, "0": False}


def parse[T: Options](
    kind: type[T], command: str, arguments: Sequence[str], extra: type | None = None, *, many: bool = False
) -> tuple[T, dict[str, Any]]:
    """The options, and those fields of the dataclass `extra` that were given: with `many`, several values of each."""
    own = [each.name for each in fields(kind)]
    added = {each.name: each for each in fields(extra) if each.name not in own} if extra else {}
    flags = make_dataclass(
        kind.__name__,
        [_optional(each, get_type_hints(extra)[name], many) for name, each in added.items()],
        bases=(kind,),
        # Checked below instead, where an error stays one line.
        namespace={"__doc__": kind.__doc__, "__post_init__": lambda self: None},
        frozen=True,
    )
    config = (tyro.conf.FlagCreatePairsOff, tyro.conf.DisallowNone)
    given = vars(tyro.cli(flags, prog=f"ensbench {command}", args=arguments, use_underscores=True, config=config))
    chosen = {name: given[name] for name in added if given[name] not in ((None, []) if many else (None,))}
    return kind(**{name: given[name] for name in own}), chosen


def _optional(original: Field, kind: Any, many: bool) -> tuple[str, Any, Any]:
    """None stands for a flag that was not given, whose default may depend on the data."""
    name, metadata = original.name, original.metadata
    naming = tyro.conf.arg(aliases=metadata.get("aliases"), help_behavior_hint="")
    if many and get_origin(kind) is tuple:  # each use of the flag is one value
        repeated = Annotated[tyro.conf.UseAppendAction[list[kind]], naming]
        return name, repeated, field(default_factory=list, metadata=metadata)
    marks = [tyro.conf.FlagConversionOff, _yes_or_no(many)] * (kind in (bool, bool | None))
    kind = tuple[kind, ...] if many else kind
    return name, Annotated[kind | None, naming, *marks], field(default=None, metadata=metadata)


def _yes_or_no(many: bool) -> PrimitiveConstructorSpec:
    """Alone, the flag means yes."""

    def answers(words: list[str]) -> Any:
        values = tuple(ANSWERS[choose(word, ANSWERS, "answer")] for word in words or ["yes"])
        if len(values) > 1 and not many:
            raise ValueError("give one answer")
        return values if many else values[0]

    return PrimitiveConstructorSpec("*", "[yes|no]", answers, lambda _: True, lambda _: [])
