# Shared by the scripts beside it, which run in the project's root: `install EXTRA` puts that extra into .venv.

unset PYTHONDONTWRITEBYTECODE  # Airflow starts many processes, and each would compile it anew

make_venv() {
  local python=${PYTHON:-python3}
  "$python" -c 'import sys; sys.exit(sys.version_info < (3, 10) and "Python 3.10 or newer is needed: set PYTHON")'
  "$python" -m venv .venv
  .venv/bin/python -m pip install --quiet --disable-pip-version-check uv
}

# It does nothing if that was done since pyproject.toml last changed.
install() {
  [ -x .venv/bin/uv ] || make_venv
  if ! cmp -s pyproject.toml ".venv/installed-$1"; then
    echo "Installing .[$1] into .venv" >&2
    .venv/bin/uv pip install --native-tls --python .venv --editable ".[$1]" 2>&1 | sed '/^ [-+~] /d' >&2
    cp pyproject.toml ".venv/installed-$1"
  fi
}
