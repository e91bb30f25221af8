"""Which lines of `setup` stop it, in the real shells."""

import shutil
import subprocess

import pytest

from airflow_zernel.agent.script import strict

STOPS = [
    "cd no_such && echo ok",
    "true && ls no_such && echo ok",
    "false && echo ok",
    "no_such_program && echo ok",
    "cd no_such && echo ok; echo more",
    "cd no_such \\\n  && echo ok",
    "cd no_such &&  # why\n  echo ok",
    "[ -d . ] && cd no_such && echo ok",
    "false || cd no_such && echo ok",
    "A=1 sh -c 'exit 3' && echo ok",
    "x=$(cat no_such) && echo ok",
    "(cd no_such && echo ok) && echo ok",
    "{ cd no_such && echo ok; }",
    "if true; then\n  cd no_such && echo ok\n  echo more\nfi",
    "if false; then :; elif true; then cd no_such && echo ok; else :; fi",
    "for name in a b; do cd $name && echo ok; done",
    "case a in (b) ;; a|c) cd no_such && echo ok ;; esac",
    "cat > no_such/file <<EOF && echo ok\nit's && text\nEOF",
    "install() { ls no_such; }\ninstall && echo ok",
    'echo "it\'s $(echo \')\') ${HOME:-"}"}" && cd no_such && echo ok',
]
STOPS_IN_BASH = ["cat no_such | sh", "ls no_such 2>&1 | tee log", "echo | ls no_such | cat && echo ok"]
GOES_ON = [
    "[ -f x ] && . x",
    "test -d x && cd x && echo ok",
    "command -v no_such >/dev/null && no_such",
    "which no_such && echo ok",
    "grep -q x /dev/null && echo ok",
    "ps -C no_such_program -o pid= | xargs -r echo",
    "lsof -t no_such | xargs -r echo",
    "python3 -c 'import sys; sys.exit(1)' && echo ok",
    "echo a | grep -q b && echo ok",
    "found=$(command -v no_such) && echo ok",
    "ls no_such >/dev/null 2>&1 && echo ok",
    "USE=false; $USE && echo ok",
    "! true && echo ok",
    "cd no_such && echo ok || true",
    "cd no_such && echo ok ||\n true",
    "{ cd no_such && echo ok; } || true",
    "if cd no_such && true; then echo ok; fi",
    "while cd no_such && true; do :; done",
    "set +e\ncd no_such && echo ok",
    "cd no_such && echo ok &",
    "has() { command -v $1; }\nhas no_such && echo ok",
    "yes | head -n 1",
    "yes | sh -c 'read answer'",
    "sh -c 'echo a; exit 120' | head -n 1",
    "grep x /dev/null | wc -l",
    "echo 'cd no_such && echo ok' # cd no_such && echo ok",
    "cat <<-'A' <<B\n\tcd no_such && 'x\n\tA\n\" && y\nB",
    "echo $((1 << 2 && 1)) `true && echo a` ${#HOME}",
]
GOES_ON_IN_BASH = [
    "[[ -f x && ( -n a || b =~ ^(a|b)$ ) ]] && . x",
    "(( 1 > 2 )) && echo ok",
    "words=(a '&&' # it's\n b) && for ((i = 0; i < 2; i++)); do true && true; done",
    "function f { true; }; f && cat <(true && echo a) <<< $'it\\'s' |& cat",
    'false | true; [ "${PIPESTATUS[0]}" = 1 ]',
    "time true && true",
]


def cases(common, in_bash):
    return [("bash", text) for text in common + in_bash] + [("dash", text) for text in common]


def run_checked(shell, text, folder):
    program = shutil.which(shell) or pytest.skip(f"needs {shell}")
    checked = strict.with_checks(f"{text}\n", is_bash=shell == "bash")
    assert checked.count("\n") == text.count("\n") + 1
    command = [program, "-ec", f"{strict.CHECK}\n{checked}echo reached"]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True)


@pytest.mark.parametrize(("shell", "text"), cases(STOPS, STOPS_IN_BASH))
def test_an_error_stops_it(shell, text, tmp_path):
    done = run_checked(shell, text, tmp_path)
    assert done.returncode
    assert not {"ok", "more", "reached"} & set(done.stdout.split())
    assert "setup: a command in line" in done.stderr


@pytest.mark.parametrize(("shell", "text"), cases(GOES_ON, GOES_ON_IN_BASH))
def test_a_question_or_a_handled_error_does_not(shell, text, tmp_path):
    plain = subprocess.run([shell, "-ec", f"{text}\necho reached"], cwd=tmp_path, capture_output=True, text=True)
    done = run_checked(shell, text, tmp_path)
    assert (done.returncode, done.stdout) == (0, plain.stdout), done.stderr


@pytest.mark.parametrize("text", ["if true; then", 'echo "a', "a && ", "cat <<EOF\n", "(" * 5000, "f() {"])
def test_broken_text_is_left_to_the_shell(text):
    assert strict.with_checks(text, is_bash=True) is None
