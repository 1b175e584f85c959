#!/usr/bin/env bash
# Installs what the tests need into .venv, and runs every check. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
source scripts/environment.sh '.[test]'

unset PYTHONDONTWRITEBYTECODE  # the tests start hundreds of processes, which would each compile the source
export OMP_NUM_THREADS=1  # tiny tensors, and test processes side by side
export TORCHINDUCTOR_VEC_ISA_OK=1  # or torch.compile first builds and loads a trial for each of the CPU's vector sets

ruff check .
ruff format --check .
mypy &
lint-imports --no-cache
npm run lint
wait $!
# Three workers keep two cores busy, since many tests wait for an editor, a peer or a time-out.
pytest --numprocesses 3 --dist loadgroup --no-loadscope-reorder -raR "$@"
