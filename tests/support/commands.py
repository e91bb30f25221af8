"""Running a command to its end."""

import subprocess


def run_command(*command, check=True, timeout=120, **options):
    """Like `subprocess.run` with captured text, but a failure shows the command's output."""
    __tracebackhide__ = True
    words = [str(word) for word in command]
    if options.get("input") is None:
        options["stdin"] = subprocess.DEVNULL
    done = subprocess.run(words, capture_output=True, text=True, errors="replace", timeout=timeout, **options)
    if check and done.returncode:
        raise AssertionError(f"{' '.join(words)} exited {done.returncode}:\n{done.stdout}{done.stderr}")
    return done
