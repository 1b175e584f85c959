#!/usr/bin/env bash
# Runs tests/windows, which drives the command line in a Windows Python under Wine. Installs that Python, from
# conda-forge, and its packages into .tools/. Needs scripts/test.sh's .venv, and Debian's wine, wine64 and
# binutils-mingw-w64-x86-64.
set -euo pipefail
cd "$(dirname "$0")/.."
export PATH="$PWD/.venv/bin:$PATH" WINEPREFIX="$PWD/.tools/wine" WINEDEBUG=-all
export WINDOWS_PYTHON="$PWD/.tools/windows-python/python.exe"
folder=$(dirname "$WINDOWS_PYTHON")

type wine x86_64-w64-mingw32-ld >/dev/null
if [ ! -e "$folder/installed" ]; then
  conda=$(command -v micromamba || command -v mamba || command -v conda) || {
    echo "The Windows Python comes from conda-forge: install micromamba, mamba or conda first." >&2
    exit 1
  }
  CONDA_SUBDIR=win-64 "$conda" create --yes --quiet --prefix "$folder" --override-channels --channel conda-forge python=3.11
  rm -rf "$folder/lib"  # pip, laid out for this machine; Windows would take it for Lib
  install=(python -m pip install --quiet --disable-pip-version-check --no-compile --no-warn-conflicts --platform win_amd64
    --python-version 3.11 --only-binary :all: --target "$folder/Lib/site-packages")
  # pip judges markers by this machine, so it would leave out colorama, and give torch the CUDA libraries of Linux.
  "${install[@]}" . colorama filelock fsspec jinja2 networkx sympy==1.13.1
  "${install[@]}" --no-deps torch==2.6.0
  rm -r "$folder"/Lib/site-packages/firstfault*  # The tests use the source.
  # Rust's libraries, and so pydantic, take random bytes from a DLL that Wine 8 lacks. This one forwards the call.
  printf 'EXPORTS\nProcessPrng = advapi32.SystemFunction036\n' >"$folder/random.def"
  x86_64-w64-mingw32-ld --shared --entry 0 -o "$folder/bcryptprimitives.dll" "$folder/random.def"
  touch "$folder/installed"
fi

# Started by a test, Wine's services would hold that test's pipes open.
mkdir -p "$WINEPREFIX"
wineserver --persistent
trap 'wineserver --kill' EXIT
wine winecfg -v win10 >/dev/null 2>&1
pytest tests/windows "$@"
