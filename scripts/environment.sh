# Sourced with what pip should install: makes and enters .venv, and installs the Python and npm packages.
[ -x .venv/bin/python ] || "${PYTHON:-python3}" -m venv .venv
export PATH="$PWD/.venv/bin:$PATH"
npm ci --no-audit --no-fund --loglevel=error &
python -m pip install --quiet --disable-pip-version-check --editable "$1"
wait $!
