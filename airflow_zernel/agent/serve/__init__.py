"""`serve` is a host's end of Airflow's one channel to it. It lives as long as the channel, and the jobs longer."""

from __future__ import annotations


def main(argv: list[str]) -> None:
    """The last argument is the state folder."""
    from airflow_zernel.agent.serve.server import serve

    serve(argv[-1])
