"""Extracts a function from its file, with what it uses of the rest, as source that the nodes can run."""

from __future__ import annotations

import ast
import builtins
import inspect
import re
import symtable
from collections.abc import Callable, Iterator
from typing import Any

from airflow_zernel.core.errors import BadSpec

Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef
Import = ast.Import | ast.ImportFrom


class Excerpt:
    """A function, and the imports, definitions and constants of its file that it needs, directly or through them."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._wrappers = _count_wrappers(function)
        self._function = function = inspect.unwrap(function)
        try:
            self._lines = "".join(inspect.findsource(function)[0]).split("\n")
            self._statements = list(_visible(ast.parse("\n".join(self._lines)), function.__code__.co_firstlineno))
            functions = (each for each in self._statements if isinstance(each, ast.FunctionDef))
            own = next(each for each in functions if _is_definition_of(each, function))
        except (OSError, TypeError, StopIteration):
            raise BadSpec(f"@task.zernel_train needs a plain `def` in a source file, not {function!r}.") from None
        self._name = function.__code__.co_name
        if inspect.isgeneratorfunction(function) and not self._wrappers:
            raise BadSpec(f"{self._name}() has a `yield`, so calling it would run none of it. Have it return a value.")
        self._values = {**function.__globals__, **_closed_over(function, own)}
        self._pieces: list[tuple[int, str]] = []
        self._constants: dict[str, Any] = {}
        self._known = {self._name}
        self._add_definition(own, self._own_decorators(own))

    def as_json(self) -> dict[str, Any]:
        return {
            "file": self._function.__code__.co_filename,
            "function": self._name,
            "constants": "".join(f"{name} = {value!r}\n" for name, value in self._constants.items()),
            "pieces": sorted(set(self._pieces)),
        }

    def _own_decorators(self, node: ast.FunctionDef) -> list[ast.expr]:
        """Return the decorators to ship. Ours is left out, with all that are applied on top of it."""
        decorators = node.decorator_list
        if ours := [index for index, each in enumerate(decorators) if "zernel_train" in ast.unparse(each)]:
            return decorators[ours[-1] + 1 :]
        # Ours is the first, under another name, unless it was called on the function after all of these.
        is_bare = self._values.get(self._name) is self._function
        return decorators if is_bare or self._wrappers >= len(decorators) else decorators[1:]

    def _add_definition(self, node: Definition, decorators: list[ast.expr]) -> None:
        first = min([node.lineno, *(each.lineno for each in decorators)])
        text = "\n".join(self._lines[first - 1 : node.end_lineno])
        self._pieces.append((first, text))
        opening = "from __future__ import annotations\n" + ("if True:\n" if node.col_offset else "")
        names = _global_names(symtable.symtable(opening + text, "", "exec"))
        # Dataclasses and their like read the types of their fields. No other annotation is evaluated.
        names |= {name for name in _field_types(node) if name in self._values and self._binders(name)}
        for name in sorted(names):
            if name not in self._known:
                self._known.add(name)
                self._add_name(name)

    def _add_name(self, name: str) -> None:
        binders = self._binders(name)
        is_builtin = hasattr(builtins, name) and not binders and name not in self._values
        if is_builtin or name.startswith("__"):
            return
        if name in self._values and _is_literal(self._values[name]):
            self._constants[name] = self._values[name]
        elif binders and isinstance(binders[-1], Definition):
            self._values.update(_closed_over(self._values.get(name), binders[-1]))
            self._add_definition(binders[-1], binders[-1].decorator_list)
        elif binders:
            self._add_imports(name, [each for each in binders if isinstance(each, Import)])
        else:
            what = f"a {type(self._values[name]).__name__}" if name in self._values else "not defined"
            raise BadSpec(
                f"{self._name}() uses {name}, which is {what}. From the rest of the file, only imports, functions, "
                "classes and plain constants go to the nodes. Make it inside the function, or pass it as an argument."
            )

    def _add_imports(self, name: str, imports: list[Import]) -> None:
        for each in imports:
            text = _import_of(name, each)
            if re.match(r"(from|import) airflow\b", text):
                raise BadSpec(
                    f"{self._name}() uses {name}, which is Airflow's, but runs on nodes that cannot reach Airflow. "
                    "Pass the value as an argument, or, if it is a credential, in secrets=."
                )
            self._pieces.append((each.lineno, text))

    def _binders(self, name: str) -> list[ast.stmt]:
        return [each for each in self._statements if name in _bound_names(each)]


def _count_wrappers(function: Any) -> int:
    return 1 + _count_wrappers(function.__wrapped__) if hasattr(function, "__wrapped__") else 0


def _closed_over(value: Any, node: Definition) -> dict[str, Any]:
    """The variables of enclosing functions, such as a `@dag`, that a function or a class's methods use."""
    definitions = [each for each in ast.walk(node) if isinstance(each, ast.FunctionDef)]
    found: dict[str, Any] = {}
    for member in map(inspect.unwrap, vars(value).values() if inspect.isclass(value) else [value]):
        if inspect.isfunction(member) and any(_is_definition_of(each, member) for each in definitions):
            found.update(inspect.getclosurevars(member).nonlocals)
    return found


def _field_types(node: Definition) -> set[str]:
    classes = (each for each in ast.walk(node) if isinstance(each, ast.ClassDef))
    types = [field.annotation for each in classes for field in each.body if isinstance(field, ast.AnnAssign)]
    return {part.id for each in types for part in ast.walk(each) if isinstance(part, ast.Name)}


def _visible(parent: ast.AST, line: int) -> Iterator[ast.stmt]:
    """The imports and definitions of the scopes around a line, but not of the definition that begins on it."""
    for node in ast.iter_child_nodes(parent):
        if isinstance(node, Definition | Import):
            yield node
        if not isinstance(node, Definition) or node.lineno < line <= (node.end_lineno or 0):
            yield from _visible(node, line)


def _is_definition_of(node: ast.FunctionDef, function: Any) -> bool:
    first = (node.decorator_list[0] if node.decorator_list else node).lineno
    return (node.name, first) == (function.__code__.co_name, function.__code__.co_firstlineno)


def _bound_names(node: ast.stmt) -> list[str]:
    if isinstance(node, Import):
        return [_bound_name(alias) for alias in node.names]
    return [node.name] if isinstance(node, Definition) else []


def _bound_name(alias: ast.alias) -> str:
    return alias.asname or alias.name.partition(".")[0]


def _import_of(name: str, node: Any) -> str:
    """Return the import of one name, without the statement's other names, which the nodes may not have."""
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
