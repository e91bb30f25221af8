"""Runs a Python function on every rank. DAG files import this, so it loads no client library until it runs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from airflow.sdk.bases.decorator import DecoratedOperator, TaskDecorator, task_decorator_factory

from airflow_zernel.operators.train import ZernelTrainOperator

if TYPE_CHECKING:
    from airflow.sdk import Context

    from airflow_zernel.core.log import Log
    from airflow_zernel.core.shipping.bundle import Member
    from airflow_zernel.core.spec import Spec

CALLER = Path(__file__).with_name("call_function.py")
# The function takes the place of these.
REPLACED = ("script", "module", "command", "args", "resume_args")


class _ZernelTrainDecoratedOperator(DecoratedOperator, ZernelTrainOperator):
    custom_operator_name = "@task.zernel_train"
    template_fields: Sequence[str] = (*DecoratedOperator.template_fields, *ZernelTrainOperator.template_fields)
    template_fields_renderers = {  # noqa: RUF012
        **DecoratedOperator.template_fields_renderers,
        **ZernelTrainOperator.template_fields_renderers,
    }

    def _describe(self, context: Context, scratch: Path, log: Log) -> tuple[Spec, dict[str, Member]]:
        from airflow_zernel.decorators.packing import pack_call

        call = scratch / "call.json"
        call.write_text(pack_call(self.python_callable, self.op_args, self.op_kwargs, context), encoding="ascii")
        self.script = CALLER
        spec, members = super()._describe(context, scratch, log)
        # By its bare name, a node runs the shipped copy, which has the call beside it.
        shipped = {f"script/{CALLER.name}": CALLER, f"script/{call.name}": call}
        return spec.replace(script=CALLER.name), {**members, **shipped}


def zernel_train(python_callable: Callable[..., Any] | None = None, **kwargs: Any) -> TaskDecorator:
    """Run the function on every rank, with the arguments of `ZernelTrainOperator`. Rank 0's value is the `result`.

    :param python_callable: The function. Its source is shipped to the nodes, and its arguments travel as JSON.
    :param kwargs: The operator's arguments, except `script`, `module`, `command`, `args` and `resume_args`.
    """
    if given := [name for name in REPLACED if name in kwargs]:
        raise TypeError(
            f"{given[0]}: @task.zernel_train runs the function itself. Pass values as its arguments, and have it "
            "call training.resume_from() for its checkpoint."
        )
    options = {"multiple_outputs": True, **kwargs}
    return task_decorator_factory(python_callable, decorated_operator_class=_ZernelTrainDecoratedOperator, **options)
