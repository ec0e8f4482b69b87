"""The README's and the manual's commands that are too slow for CI run as written, where their data can be had."""

import re
import subprocess
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file

from benchmarks import paper_logs, synthetic
from ensbench import build_network
from tests.helpers import ROOT, environment, save_dataset, save_logits, save_photographs
from tests.test_regress import frame

PAGES = ("README.md", *(f"docs/{name}.md" for name in ("usage", "methods", "scoring", "reports")))
LEFT_OUT = re.compile(r"^make |(train|ens/).* --dataset CIFAR")  # those would download it


def save_a_users_files():
    members, labels = synthetic.members(9, 200, 10)
    for name, array in {"labels": labels, "samples": members[6:]}.items():
        np.save(name, array)
    for number in range(3):
        np.save(f"member{number + 1}", members[number])
        np.save(f"seed{number + 1}", members[number + 3])
    save_logits()
    frame().to_csv("houses.csv", index=False)
    save_photographs("photos")
    Path("runs/a").mkdir(parents=True)
    save_file(build_network("timm:resnet18", 2).state_dict(), "runs/a/best.safetensors")
    save_dataset("test.npz", train=0, side=32)
    Path("nets.py").write_text("import ensbench\ndef make(classes): return ensbench.build_network('ConvNet', classes)")
    for name in ("a.pth", "b.pth"):
        torch.save(build_network("ConvNet", 4).state_dict(), name)
    paper_logs.write_zip(Path("logs.zip"), paper_logs.PANELS[3:5], samples=5)
    for folder in ("ens", "train"):
        Path(folder).symlink_to(ROOT / folder)


def test_each_command_succeeds(run):
    save_a_users_files()
    run("score seed1.npy seed2.npy seed3.npy --labels labels.npy --name deepens --dataset CIFAR10 --model VGG16BN")
    blocks = [block for page in PAGES for block in re.findall(r"(?s)```bash\n(.*?)```", (ROOT / page).read_text())]
    lines = [line for line in "".join(blocks).replace("\\\n", "").splitlines() if re.match(r"\w", line)]
    assert len(lines) > 20
    run("train regular --dataset Digits --model ConvNet")
    run("eval onenet --dataset Digits")
    for line in (line for line in lines if not LEFT_OUT.search(line)):
        result = subprocess.run(["bash", "-c", line], env=environment(), capture_output=True, text=True)
        assert result.returncode == 0, (line, result.stderr)
