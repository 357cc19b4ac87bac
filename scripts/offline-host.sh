#!/usr/bin/env bash
# Builds halfweight on a GPU host that has no network.
#
#   scripts/offline-host.sh gather [--model]   where there is a network: fills .offline/ with nlohmann/json, Eigen
#                                              and GoogleTest; --model adds the tests' real model (270 MB), for
#                                              which halfweight must be installed
#   scripts/offline-host.sh install            on the host, once the checkout and .offline/ are copied there. It
#                                              compiles only the kernels for the host's GPUs; set KERNELS=all to
#                                              build and test every set
#   scripts/offline-host.sh test [PYTEST ARGS] on the host: the C++ and Python tests
#
# The host needs a compiler, the CUDA toolkit, CMake, Ninja, and a Python (set PYTHON to choose it) with nanobind,
# scikit-build-core and the run-time and test dependencies of pyproject.toml.
set -euo pipefail
cd "$(dirname "$0")/.."
export PYTHON=${PYTHON:-python3}
supplies=$PWD/.offline
build=build/offline

case ${1:-} in
  gather)
    "$PYTHON" -m pip install --quiet --upgrade --no-deps --no-compile --target "$supplies/python" nlohmann-json
    eigen=$(mktemp -d)
    trap 'rm -rf "$eigen"' EXIT
    "$PYTHON" -m pip install --quiet --no-deps --no-compile --target "$eigen" cmeel-eigen
    mkdir -p "$supplies/eigen/include"
    (cd "$eigen/cmeel.prefix/include/eigen3" &&
      cp -r --parents Eigen/{Core,Cholesky,Jacobi} Eigen/src/{Core,Cholesky,Jacobi,misc,plugins} "$supplies/eigen/include")
    scripts/fetch-googletest.sh "$supplies/googletest"
    if [[ ${2:-} == --model ]]; then
      model=$("$PYTHON" -c 'from halfweight import hub; print(hub.model_folder("HuggingFaceTB/SmolLM2-135M-Instruct"))')
      cp -rLT "$model" "$supplies/model"
    fi
    ;;
  install)
    [[ -d $supplies ]] || { echo "there is no .offline/: run '$0 gather' where there is a network" >&2; exit 1; }
    CMAKE_PREFIX_PATH=$supplies/python/nlohmann_json:$supplies/eigen:$supplies/googletest:${CMAKE_PREFIX_PATH:-} \
      "$PYTHON" -m pip install --no-index --no-build-isolation --no-deps . --config-settings=build-dir="$build" \
      --config-settings=cmake.define.HALFWEIGHT_TESTS=ON \
      --config-settings=cmake.define.HALFWEIGHT_KERNELS="${KERNELS:-native}" \
      --config-settings=cmake.define.HALFWEIGHT_CUDA="${HALFWEIGHT_CUDA:-ON}"
    ;;
  test)
    export HF_HUB_OFFLINE=1
    [[ ! -d $supplies/model ]] || export HALFWEIGHT_TEST_MODEL=$supplies/model
    ctest --test-dir "$build" --output-on-failure --no-tests=error
    "$PYTHON" -m pytest "${@:2}"
    ;;
  *)
    sed -n '2,/^set /s/^# \?//p' "scripts/$(basename "$0")" >&2
    exit 2
    ;;
esac
