"""The types that the arguments of the operators, the sensors and `targets.*` share. Only type checkers load this."""

from __future__ import annotations

from collections.abc import Mapping
from datetime import timedelta
from os import PathLike
from typing import Any, TypeAlias

from airflow.sdk import XComArg

# Text, a Jinja template or an upstream task's output. The last two can stand for a value of any type.
Templated: TypeAlias = str | XComArg
# Seconds, or a timedelta.
Duration: TypeAlias = float | timedelta | Templated
FilePath: TypeAlias = PathLike[str] | Templated
# One item of a command line, or an environment variable's value. Numbers and paths become text.
Word: TypeAlias = float | FilePath
# What `targets.local`, `targets.ssh` and `targets.kubernetes` return.
TargetArgument: TypeAlias = Mapping[str, Any] | XComArg
