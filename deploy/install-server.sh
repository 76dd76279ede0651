#!/usr/bin/env bash
# Install the server and its commands, without torch, in a virtual environment of their own.
#   deploy/install-server.sh /opt/kvshm
# Run it again to upgrade. PYTHON names the interpreter, which must be 3.11 or later.
set -euo pipefail
venv=${1:?"usage: $0 DIRECTORY"}
source=$(cd "$(dirname "$0")/.." && pwd)
python=${PYTHON:-python3}

"$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' ||
  { echo "kvshm needs Python 3.11 or later; set PYTHON=python3.11" >&2; exit 1; }
"$python" -m venv "$venv"
pip=("$venv/bin/python" -m pip --disable-pip-version-check install --quiet --no-warn-conflicts)
"${pip[@]}" $("$python" "$source/scripts/requirements.py" server)
"${pip[@]}" --no-deps --force-reinstall "$source"
"$venv/bin/kvshm" --version
