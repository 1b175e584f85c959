#!/usr/bin/env bash
# Runs the probe's tests, and the code that fixes write, on older releases of torch: conda-forge's CPU builds, which it
# installs into .tools/. Arguments go to pytest. TORCH="2.3.1 2.4.1:3.9" chooses other releases, and their Python.
set -euo pipefail
cd "$(dirname "$0")/.."

unset PYTHONDONTWRITEBYTECODE
export OMP_NUM_THREADS=1

# Prints the folder of an environment with this torch and this Python. Further arguments go to pip.
environment() {
  local folder="$PWD/.tools/torch-$1-py$2" conda
  if [ ! -e "$folder/installed" ]; then
    conda=$(command -v micromamba || command -v mamba || command -v conda) || {
      echo "Older releases of torch come from conda-forge: install micromamba, mamba or conda first." >&2
      return 1
    }
    # Releases before 2.3 need NumPy 1, and a setuptools that still has pkg_resources.packaging.
    "$conda" create --yes --quiet --prefix "$folder" --override-channels --channel conda-forge \
      "python=$2" "pytorch=$1=cpu_*" 'numpy<2' 'setuptools<70' pip >&2 || return
    "$folder/bin/python" -m pip install --quiet --disable-pip-version-check --root-user-action ignore \
      accelerate einops hypothesis pytest pytest-asyncio pytest-timeout transformers==4.51.3 "${@:3}" >&2 || return
    touch "$folder/installed"
  fi
  echo "$folder"
}

# Those of the probe's tests that import nothing else of ours, and so run on any Python that it supports.
probe_alone=$(grep -LE '^(import|from) firstfault(_engine|_rules)?\b' tests/probe/test_*.py)
failed=0
for release in ${TORCH:-2.1.0 2.1.0:3.9 2.6.0}; do
  IFS=: read -r torch python <<<"$release"
  echo "torch $torch, Python ${python:=3.10}"
  if [ "$python" = 3.9 ]; then
    folder=$(environment "$torch" "$python")
    options=(--confcutdir tests/probe -o testpaths="$probe_alone" -o pythonpath="tests engine")
  else
    folder=$(environment "$torch" "$python" --editable .)
    options=(-o testpaths="tests/probe tests/rewrites tests/lint/test_cast_*.py")
  fi
  CONDA_PREFIX=$folder PATH="$folder/bin:$PATH" python -m pytest -p older_torch "${options[@]}" "$@" || failed=1
done
exit $failed
