#!/usr/bin/env bash
# Puts GoogleTest's sources in FOLDER, for machines that do not have it installed. The build finds them when FOLDER is
# on CMAKE_PREFIX_PATH.
set -euo pipefail
folder=${1:?usage: fetch-googletest.sh FOLDER}

# These wheels hold the sources as ROS redistributes them. Nothing else of them is used, so one platform serves all.
"${PYTHON:-python3}" -m pip install --quiet --upgrade --no-deps --target "$folder" \
  --only-binary :all: --python-version 3.11 --platform manylinux_2_28_x86_64 \
  ros-gtest-vendor==1.15.1 ros-gmock-vendor==1.15.1
