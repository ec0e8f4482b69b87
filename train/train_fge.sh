#!/usr/bin/env bash
# bash train/train_fge.sh DATASET ARCH RUN MODELS_DIR DATA_PATH [any flag of `ensbench train fge`]
set -euo pipefail
source "$(dirname "${BASH_SOURCE[0]}")/launch.sh"
launch_run fge "$@"
