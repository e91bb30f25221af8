"""The ways in which a request to a target goes wrong. Each message is written for the task's log."""


class ZernelError(Exception):
    """Any of the below."""


class BadSpec(ZernelError):
    """An argument is wrong, and no retry will help. The message names the argument and the fix."""


class Refused(ZernelError):
    """The target, or this machine, said no: bad credentials, a missing permission, a host that falls short."""


class Unreachable(ZernelError):
    """The target did not answer. This says nothing about the job, so callers wait and ask again."""


class Conflict(ZernelError):
    """Someone else wrote the record first."""


class Superseded(ZernelError):
    """A later attempt owns the job, or its record is gone."""
