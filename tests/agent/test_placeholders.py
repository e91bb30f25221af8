import subprocess

from hypothesis import given, settings
from hypothesis import strategies as st

from airflow_zernel.agent.placeholders import fill_shell_line

LINE = r"""printf '%s|' {checkpoint_dir} "a \" {checkpoint_dir}" 'b {checkpoint_dir}' \'{checkpoint_dir} {checkpoint}"""


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.text(""" '"\\$`();*#{}\nab/""", min_size=1))
def test_a_path_stays_text_in_any_quotes_of_a_shell_line(path):
    line = fill_shell_line(LINE, {"checkpoint_dir": path, "checkpoint": ""})
    assert subprocess.check_output(["sh", "-c", line], text=True) == f"""{path}|a " {path}|b {path}|'{path}|"""
