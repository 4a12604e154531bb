"""Replace built-in functions in such a way that the job cannot tell."""

from __future__ import annotations

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

_PACKAGE = __name__.rpartition(".")[0]
_BINDING_IN_CLASSES = ("pathlib", "glob", "subprocess")


def hide_frames(error: BaseException) -> None:
    """Take the hook's frames out of a traceback. Before Python 3.11 the outermost one stays."""
    head = link = error.__traceback__
    while link and link.tb_next:
        if link.tb_next.tb_frame.f_globals.get("__package__") == _PACKAGE:
            link.tb_next = link.tb_next.tb_next
        else:
            link = link.tb_next
    error.__traceback__ = head and head.tb_next


def through(handler: Callable[..., Any], original: Callable[..., Any]) -> Callable[..., Any]:
    """A function that gives `handler` the original and the arguments of each call."""

    def call(*args: Any, **options: Any) -> Any:
        try:
            return handler(original, args, options)
        except BaseException as error:
            hide_frames(error)
            raise

    return call


def disguise(original: Any, function: Callable[..., Any]) -> Any:
    """An object that calls `function`, and passes for `original` in every other way.

    A class that holds a plain function would bind it. `shutil` asks `os.stat in os.supports_fd`.
    """
    members = {
        "__call__": staticmethod(function),
        "__class__": type(original),
        "__wrapped__": original,
        "__doc__": original.__doc__,
        "__module__": original.__module__,
        "__getattr__": lambda self, name: getattr(original, name),
        "__reduce_ex__": lambda self, protocol: original.__name__,
        "__repr__": lambda self: repr(original),
        "__hash__": lambda self: hash(original),
        "__eq__": lambda self, other: other is self or other is original,
    }
    return type(type(original).__name__, (), members)()


def disguise_class(original: Any, function: Callable[..., Any]) -> Any:
    """The same for a class. The objects that it makes are of the original class."""
    from abc import ABCMeta

    class Disguise(ABCMeta):
        def __call__(cls, *args: Any, **options: Any) -> Any:
            try:
                return (function if cls is ours else super().__call__)(*args, **options)
            except BaseException as error:
                hide_frames(error)
                raise

        def __instancecheck__(cls, value: Any) -> bool:
            return type.__instancecheck__(original if cls is ours else cls, value)

        def __subclasscheck__(cls, other: Any) -> bool:
            return type.__subclasscheck__(original if cls is ours else cls, other)

        def __setattr__(cls, name: str, value: Any) -> None:
            type.__setattr__(original if cls is ours else cls, name, value)

        def __eq__(cls, other: object) -> bool:
            return other is cls or (cls is ours and other is original)

        def __hash__(cls) -> int:
            return hash(original) if cls is ours else id(cls) >> 4

    ours = None
    members = {"__module__": original.__module__, "__doc__": original.__doc__, "__slots__": ()}
    ours = Disguise(original.__name__, (original,), members)
    return ours


def replace_everywhere(wrappers: list[tuple[Any, Any]]) -> None:
    """Put each wrapper wherever a module holds its original.

    A `.pth` file may have imported modules before the hook, and some keep functions in classes.
    """
    by_id = {id(original): wrapper for original, wrapper in wrappers}
    owners: list[Any] = []
    for name, module in list(sys.modules.items()):
        if not name.startswith(_PACKAGE) and hasattr(module, "__dict__"):
            owners.append(module)
            if name.partition(".")[0] in _BINDING_IN_CLASSES:
                classes = (value for value in vars(module).values() if isinstance(value, type))
                owners += [value for value in classes if value.__module__ == name]
    for owner in owners:
        members = vars(owner)
        if isinstance(owner, type) or not by_id.keys().isdisjoint(map(id, members.values())):
            for name, value in list(members.items()):
                held = value.__func__ if type(value) is staticmethod else value
                if id(held) in by_id:
                    setattr(owner, name, by_id[id(held)])
