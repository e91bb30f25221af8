"""Read YAML and JSON as `kubectl` does, within bounds. No error quotes the text, which may hold a Secret."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml
from yaml._yaml import CParser
from yaml.composer import Composer
from yaml.constructor import SafeConstructor
from yaml.resolver import Resolver

from airflow_zernel.backends.kubernetes.resources import Object
from airflow_zernel.core.errors import BadSpec

# The first is also about the most that a cluster stores as one object. Both count aliases as what they stand for.
MAX_SIZE = 2**20
MAX_VALUES = 100_000
TAG = "tag:yaml.org,2002:"
# YAML 1.1 gives these a type of their own: 2030-01-02, = and <<.
TEXT_TAGS = ("str", "timestamp", "value", "merge")


def is_text(given: str) -> bool:
    """Rather than a file's path."""
    return "\n" in given.strip() or ": " in given or given.lstrip("\ufeff \t\r\n").startswith(("{", "["))


def read_text(path: Path, where: str) -> str:
    """`where` begins each error's message."""
    try:
        with path.open("rb") as file:
            content = file.read(MAX_SIZE + 1)
        _check_size(len(content), where)
        return content.decode(json.detect_encoding(content))
    except OSError as error:
        raise BadSpec(f"{where} cannot be read: {error.strerror}.") from None
    except UnicodeError:
        raise BadSpec(f"{where} is not Unicode text. Save it as UTF-8.") from None


def parse(text: str, where: str) -> list[Any]:
    """The documents that are not empty, as plain JSON values that share no parts."""
    _check_size(len(text), where)
    text = text.removeprefix("\ufeff")
    try:
        with suppress(json.JSONDecodeError):  # YAML reads most JSON too, but not its surrogate pairs.
            return [json.loads(text)]
        return [document for document in _Reader(text, where).documents() if document is not None]
    except yaml.MarkedYAMLError as error:
        raise BadSpec(f"{where} is not valid YAML: {_explain(error)}.") from None
    except yaml.reader.ReaderError as error:
        line = text.encode()[: error.position].count(b"\n") + 1
        raise BadSpec(f"{where} is not valid YAML: line {line}: {error.reason}.") from None
    except RecursionError:
        raise BadSpec(f"{where} is nested too deeply, or has an alias inside its own anchor.") from None


def dump(objects: Iterable[Object]) -> str:
    return yaml.dump_all(objects, Dumper=_Dumper, sort_keys=False, allow_unicode=True)


def _check_size(size: int, where: str) -> None:
    if size > MAX_SIZE:
        raise BadSpec(f"{where} is over {MAX_SIZE // 2**20} MiB. Put data in an image or on a volume.")


def _explain(error: yaml.MarkedYAMLError) -> str:
    mark, began = error.problem_mark, error.context_mark
    place = f"line {mark.line + 1}, column {mark.column + 1}: " if mark else ""
    context = f", {error.context} that begins on line {began.line + 1}" if began else ""
    # A password that a template put there unquoted can read as an alias or a tag, and its name is then most of it.
    said = re.sub(r"(alias|anchor|tag|handle) '.*'", r"\1", f"{error.problem}{context}")
    return f"{place}{said}"


def _mistake(node: yaml.Node, problem: str) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark)


class _Reader(Composer, CParser, SafeConstructor, Resolver):
    """On libyaml's parser, of which `kubectl`'s is a port. Its composer would overflow the C stack on deep nesting."""

    def __init__(self, text: str, where: str) -> None:
        CParser.__init__(self, text)
        for base in (Composer, SafeConstructor, Resolver):
            base.__init__(self)
        self._where, self._size, self._values = where, 0, 0

    def documents(self) -> Iterable[Any]:
        while self.check_node():
            if node := self.get_node():
                yield self._value(node)

    def compose_node(self, parent: yaml.Node | None, index: Any) -> yaml.Node:
        if not isinstance(event := self.peek_event(), yaml.AliasEvent):
            self.anchors.pop(getattr(event, "anchor", None), None)  # An anchor may be defined again.
        return super().compose_node(parent, index)

    def _value(self, node: yaml.Node) -> Any:
        self._count(node)
        if isinstance(node, yaml.MappingNode):
            return self._mapping(node)
        if isinstance(node, yaml.ScalarNode):
            return self._scalar(node)
        return [self._value(item) for item in node.value]

    def _count(self, node: yaml.Node) -> None:
        self._values += 1
        self._size += len(node.value)
        if self._values > MAX_VALUES or self._size > MAX_SIZE:
            limits = f"{MAX_SIZE // 2**20} MiB or {MAX_VALUES:,} values"
            raise BadSpec(f"{self._where} is too large: with its aliases expanded, it is over {limits}.")

    def _mapping(self, node: yaml.MappingNode) -> Object:
        merged: Object = {}
        own: Object = {}
        for key, value in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise _mistake(key, "a key should be text. Is this a {{ template }} that was not filled in?")
            self._count(key)
            if key.tag == f"{TAG}merge":
                for source in reversed(value.value) if isinstance(value, yaml.SequenceNode) else [value]:
                    if not isinstance(source, yaml.MappingNode):
                        raise _mistake(key, "<< should be given a mapping, or a list of them")
                    merged.update(self._value(source))
            elif key.value in own:
                hint = ". Is a --- missing above?" if key.value in ("apiVersion", "kind") else ", so keep one"
                raise _mistake(key, f"{key.value!r} is given twice{hint}")
            else:
                own[key.value] = self._value(value)
        return {**merged, **own}

    def _scalar(self, node: yaml.ScalarNode) -> Any:
        kind = node.tag.removeprefix(TAG)
        if kind not in (*TEXT_TAGS, "null", "bool", "int", "float"):
            raise _mistake(node, "Kubernetes has no use for a tag. Put text that begins with ! in quotes")
        if kind in TEXT_TAGS or ":" in node.value:  # YAML 1.1 would read 12:30 as a number in base 60.
            return node.value
        try:
            value = self.yaml_constructors[node.tag](self, node)
        except (ValueError, KeyError, IndexError):
            return node.value
        if isinstance(value, float) and not math.isfinite(value):
            return node.value
        return int(value) if isinstance(value, float) and value.is_integer() else value


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_str(self, data: str) -> yaml.ScalarNode:
        return self.represent_scalar(f"{TAG}str", data, style="|" if "\n" in data else None)


_Dumper.add_representer(str, _Dumper.represent_str)
