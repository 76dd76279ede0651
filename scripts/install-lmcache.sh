#!/usr/bin/env bash
# Install LMCache, the benchmarks' peer, in .venv-lmcache: install-lmcache.sh [BASE]
#
# It gets an environment of its own because it pins other versions of several packages, and because
# kvshm answers to LMCache's connector name only where LMCache is absent. That environment sees
# BASE behind its own packages, so torch, vLLM and kvshm are installed once. BASE is .venv, or
# .venv-gpu for a GPU.
set -euo pipefail
cd "$(dirname "$0")/.."
base=${1:-.venv} venv=.venv-lmcache

site() { "$1/bin/python" -c 'import site; print(site.getsitepackages()[0])'; }

torch=$("$base/bin/python" -c 'from importlib.metadata import version; print(version("torch"))') ||
  { echo "install $base first: make $base/.vllm" >&2; exit 1; }

echo "==> Installing LMCache 0.5.7.post1 in $venv (about a minute)"
"$base/bin/python" -m venv --without-pip "$venv"
"$base/bin/python" -c 'import sys; print(f"import site; site.addsitedir({sys.argv[1]!r})")' \
  "$(site "$base")" >"$(site $venv)/base-environment.pth"
# Naming torch's exact build keeps pip from ever choosing the CUDA one.
"$venv/bin/python" -m pip --disable-pip-version-check install -q --no-warn-conflicts \
  lmcache==0.5.7.post1 "torch==$torch"
