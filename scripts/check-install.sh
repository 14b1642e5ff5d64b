#!/usr/bin/env bash
# Usage: scripts/check-install.sh wheel|git|python313|lowest
# Installs the last commit in a new environment outside the checkout, and runs the demo there.
# python313 and lowest (the declared lower bounds, on Python 3.12) also run tests: TESTS, or a quick part.
set -euo pipefail
# The checkout must not stand in for what was installed.
unset PYTHONPATH
root=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
git clone --quiet "$root" "$work/clone"
cd "$work"
install() { "$root/scripts/install.sh" "$work/venv" --quiet "$@"; }
pinned=(--constraint clone/constraints.txt)

case ${1:-} in
wheel)
    install "${pinned[@]}" --requirement clone/pyproject.toml
    "$root/scripts/uv.sh" build --quiet --python venv/bin/python --out-dir dist clone
    install "${pinned[@]}" dist/*.whl
    rm -rf clone
    ;;
git)
    install "${pinned[@]}" "git+file://$work/clone"
    rm -rf clone
    ;;
python313) PYTHON=3.13 install "${pinned[@]}" --editable './clone[dev]' ;;
lowest) PYTHON=3.12 install --resolution lowest-direct --editable './clone[dev]' ;;
*)
    sed -n '2s/^# //p' "$0" >&2
    exit 2
    ;;
esac

venv/bin/python --version
venv/bin/bayes-sd demo -o demo
for file in fit.nc bands.png report.html; do test -s "demo/$file"; done
venv/bin/bayes-sd predict reference --model Qwen/Qwen3-8B --hardware H100 --rps 2
if [ -d clone ]; then
    cd clone
    # shellcheck disable=SC2086  # TESTS is a list of pytest's arguments.
    ../venv/bin/pytest -q ${TESTS:-tests/runs tests/readers tests/reporting/test_plots.py tests/test_catalogue.py}
fi
echo "The $1 install works."
