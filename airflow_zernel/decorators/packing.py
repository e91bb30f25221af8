"""Turn a call of a function into JSON: its source, what that uses from the rest of its file, and its arguments."""

from __future__ import annotations

import ast
import builtins
import inspect
import json
import os
import symtable
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

from airflow_zernel.core.errors import BadSpec

Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef
Import = ast.Import | ast.ImportFrom


def pack_call(
    function: Callable[..., Any], args: Collection[Any], kwargs: Mapping[str, Any], context: Mapping[str, Any]
) -> str:
    """As in any TaskFlow function, a parameter that is not given and is named like a context key gets its value."""
    signature = inspect.signature(function)
    given = signature.bind_partial(*args, **kwargs).arguments
    named = (name for name, each in signature.parameters.items() if each.kind != each.VAR_KEYWORD)
    kwargs = {**kwargs, **{name: context[name] for name in named if name in context and name not in given}}
    for name, value in signature.bind_partial(*args, **kwargs).arguments.items():
        try:
            json.dumps(value, default=_plain)
        except (TypeError, ValueError) as error:
            raise BadSpec(
                f"{function.__name__}(): its argument {name} goes to the nodes as JSON, but {error}. "
                "Pass text, numbers, lists and dicts, such as the path of the data."
            ) from None
    return json.dumps({**_Excerpt(function).as_json(), "args": list(args), "kwargs": kwargs}, default=_plain)


def _plain(value: Any) -> Any:
    if isinstance(value, os.PathLike):
        return str(value)
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, Sequence) and not isinstance(value, bytes):  # the outputs of a mapped task
        return list(value)
    raise TypeError(f"that cannot hold a {type(value).__name__}")


class _Excerpt:
    """A function, and the imports, definitions and constants of its file that it needs, directly or through them."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function = inspect.unwrap(function)
        try:
            self._lines = "".join(inspect.findsource(function)[0]).split("\n")
            self._statements = list(_visible(ast.parse("\n".join(self._lines)), function.__code__.co_firstlineno))
            own = next(each for each in self._statements if _is_definition_of(each, function))
        except (OSError, TypeError, StopIteration):
            raise BadSpec(f"@task.zernel_train needs a plain `def` in a source file, not {function!r}.") from None
        self._name = function.__code__.co_name
        self._values = {**function.__globals__, **inspect.getclosurevars(function).nonlocals}
        self._pieces: list[tuple[int, str]] = []
        self._constants: dict[str, Any] = {}
        self._known = {self._name}
        self._add_definition(own)

    def as_json(self) -> dict[str, Any]:
        return {
            "file": self._function.__code__.co_filename,
            "function": self._name,
            "constants": "".join(f"{name} = {value!r}\n" for name, value in self._constants.items()),
            "pieces": sorted(set(self._pieces)),
        }

    def _add_definition(self, node: Any) -> None:
        """Airflow's decorators stay behind, with all that is applied on top of them."""
        decorators = node.decorator_list
        ours = [index for index, each in enumerate(decorators) if "zernel_train" in ast.unparse(each)]
        if node.name == self._name:
            decorators = decorators[(ours or [0])[-1] + 1 :]
        first = min(each.lineno for each in (node, *decorators))
        text = "\n".join(self._lines[first - 1 : node.end_lineno])
        self._pieces.append((first, text))
        opening = "from __future__ import annotations\n" + ("if True:\n" if node.col_offset else "")
        for name in sorted(_global_names(symtable.symtable(opening + text, "", "exec"))):
            if name not in self._known:
                self._known.add(name)
                self._add_name(name)

    def _add_name(self, name: str) -> None:
        binders = [each for each in self._statements if name in _bound_names(each)]
        is_builtin = hasattr(builtins, name) and not binders and name not in self._values
        if is_builtin or name.startswith("__"):
            return
        if name in self._values and _is_literal(self._values[name]):
            self._constants[name] = self._values[name]
        elif binders and isinstance(binders[-1], Definition):
            self._add_definition(binders[-1])
        elif binders:
            self._pieces += [(each.lineno, _import_of(name, each)) for each in binders if isinstance(each, Import)]
        else:
            what = f"a {type(self._values[name]).__name__}" if name in self._values else "not defined"
            raise BadSpec(
                f"{self._name}() uses {name}, which is {what}. From the rest of the file, only imports, functions, "
                "classes and plain constants go to the nodes. Make it inside the function, or pass it as an argument."
            )


def _visible(parent: ast.AST, line: int) -> Iterator[ast.stmt]:
    """The imports and definitions of the scopes around a line, but not of the definition that begins on it."""
    for node in ast.iter_child_nodes(parent):
        if isinstance(node, Definition | Import):
            yield node
        if not isinstance(node, Definition) or node.lineno < line <= (node.end_lineno or 0):
            yield from _visible(node, line)


def _is_definition_of(node: ast.stmt, function: Any) -> bool:
    if not isinstance(node, ast.FunctionDef) or node.name != function.__code__.co_name:
        return False
    return bool((node.decorator_list[0] if node.decorator_list else node).lineno == function.__code__.co_firstlineno)


def _bound_names(node: ast.stmt) -> list[str]:
    if isinstance(node, Import):
        return [_bound_name(alias) for alias in node.names]
    return [node.name] if isinstance(node, Definition) else []


def _bound_name(alias: ast.alias) -> str:
    return alias.asname or alias.name.partition(".")[0]


def _import_of(name: str, node: Any) -> str:
    """Without the statement's other names, which the nodes may not have."""
    fields = {**dict(ast.iter_fields(node)), "names": [alias for alias in node.names if _bound_name(alias) == name]}
    return ast.unparse(type(node)(**fields))


def _global_names(table: symtable.SymbolTable) -> set[str]:
    is_top = table.get_name() == "top" and table.get_lineno() == 0
    own = {each.get_name() for each in table.get_symbols() if each.is_referenced() and (is_top or each.is_global())}
    return own.union(*map(_global_names, table.get_children()))


def _is_literal(value: Any) -> bool:
    try:
        return bool(ast.literal_eval(repr(value)) == value)
    except (ValueError, SyntaxError, TypeError):
        return False
