# shellcheck shell=bash
# For scripts/test: environments at the two ends of the supported range, which hold the wheel and not the checkout.

make_oldest() {
  # Airflow 3.1.8 sets few upper bounds and breaks on later libraries, so all else is as it was in its first week.
  install_wheel .venv-oldest 3.10 --constraints <(lower_bounds) --exclude-newer 2026-03-15T00:00:00Z
}

make_newest() {
  install_wheel .venv-newest 3.14 ${ZERNEL_CONSTRAINTS:+--constraints "$ZERNEL_CONSTRAINTS"} --upgrade
}

lower_bounds() {
  sed -En '/^dependencies = \[/,/^]/s/^ *"([a-z0-9-]+).*>=([0-9.]+).*/\1==\2/p' pyproject.toml
}

# install_wheel FOLDER PYTHON [ARGUMENTS OF `uv pip install`]. uv looks for that Python on the PATH, or downloads it.
install_wheel() {
  local uv=(.venv/bin/uv --quiet --system-certs) wheel
  echo "Installing the wheel into $1, on Python $2" >&2
  [ -x "$1/bin/python" ] || "${uv[@]}" venv --clear --python "$2" "$1"
  "${uv[@]}" build --clear --out-dir "$1/dist" ${ZERNEL_CONSTRAINTS:+--build-constraints "$ZERNEL_CONSTRAINTS"}
  wheel=$(echo "$1"/dist/*.whl)
  "${uv[@]}" pip install --python "$1" --reinstall-package airflow-zernel "${wheel}[test]" "${@:3}"
}
