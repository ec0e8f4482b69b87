#!/usr/bin/env bash
# A worked sweep of BNNLR calibrators: bash utils/bnnlr_sweep.sh [LOGITS.npz] [more flags]
# Without a file, it first makes one from a small classifier of the embedded digits.
set -euo pipefail
PATH="$PATH:$(dirname "${BASH_SOURCE[0]}")/../.venv/bin"

if [[ ${1:--} == -* ]]; then
    set -- digits_logits.npz "$@"
    [[ -e $1 ]] || "$(dirname "$(command -v ensbench)")/python" - "$1" <<'PYTHON'
import sys

import numpy as np
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression

images, labels = load_digits(return_X_y=True)
train, valid, test = np.split(np.random.default_rng(0).permutation(len(labels)), [100, 1000])
logits = LogisticRegression(max_iter=1000).fit(images[train], labels[train]).decision_function(images)
np.savez(sys.argv[1], val_logits=logits[valid], val_labels=labels[valid], test_logits=logits[test], test_labels=labels[test])
PYTHON
fi

# 2 forms × 2 widths × 2 schedules, each validated every 10 epochs. Run it again to carry on; add --status to look.
ensbench calibrate sweep --data_dir "$1" \
    --form residual plain --layer_dim 32 64 \
    --epochs 20 --lr 0.01 \
    --epochs 10 20 --lr 0.01 0.003 \
    --save_model_every 10 "${@:2}"
