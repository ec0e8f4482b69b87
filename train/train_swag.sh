#!/usr/bin/env bash
# bash train/train_swag.sh DATASET ARCH RUN MODELS_DIR DATA_PATH [any flag of `ensbench train swag`]
set -euo pipefail
source "$(dirname "${BASH_SOURCE[0]}")/launch.sh"
launch_run swag "$@"
