# shellcheck shell=bash
# Shared by the scripts beside it, which run in the project's root: `install EXTRA` puts that extra into .venv.
# ZERNEL_CONSTRAINTS may name a file of versions to keep to.

unset PYTHONDONTWRITEBYTECODE  # Airflow starts many processes, and each would compile it anew
constraints=${ZERNEL_CONSTRAINTS:-/dev/null}

make_venv() {
  local python=${PYTHON:-python3}
  "$python" -c 'import sys; sys.exit(sys.version_info < (3, 10) and "Python 3.10 or newer is needed: set PYTHON")'
  "$python" -m venv .venv
  .venv/bin/python -m pip install --quiet --disable-pip-version-check --constraint "$constraints" uv
}

# It does nothing if that was done since pyproject.toml and the constraints last changed.
install() {
  local wanted stamp=.venv/installed-$1
  [ -x .venv/bin/uv ] || make_venv
  wanted=$(cat pyproject.toml "$constraints" | cksum)
  if [ "$wanted" != "$(cat "$stamp" 2>/dev/null)" ]; then
    echo "Installing .[$1] into .venv" >&2
    .venv/bin/uv pip install --system-certs --python .venv --editable ".[$1]" \
      ${ZERNEL_CONSTRAINTS:+--constraints "$constraints" --build-constraints "$constraints"} 2>&1 |
      sed '/^ [-+~] /d' >&2
    echo "$wanted" >"$stamp"
  fi
}
