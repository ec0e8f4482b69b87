#!/usr/bin/env bash
# bash train/train_cifar.sh --dataset CIFAR100 --arch PreResNet110 --method regular|vi|batchens [--start I --end J --datapath DIR --dir DIR --worker NAME] [any flag of `ensbench train`]
set -euo pipefail
source "$(dirname "${BASH_SOURCE[0]}")/launch.sh"
launch --dataset CIFAR10 --arch VGG16BN "$@"
