"""`serve` is a host's end of Airflow's one channel to it. It lives as long as the channel, and the jobs longer."""

from __future__ import annotations


def main(argv: list[str]) -> None:
    """The arguments are `STATE_DIR` on the host, or `inside PLAN_FILE CARD...` in a container."""
    if argv[0] == "inside":
        from airflow_zernel.agent.serve.inside import hold_and_run

        hold_and_run(argv[1], argv[2:])
    from airflow_zernel.agent.serve.server import serve

    serve(argv[0])
