"""Which regular network vi and fge start from."""

from pathlib import Path

import torch

from ensbench.methods import regular
from tests.helpers import lively, same_weights, save_dataset

TOY = "--dataset toy.npz --model ConvNet --batch_size 100"


def metas(training):
    found = (torch.load(path)["meta"] for path in sorted(Path("models").rglob("*.pt")))
    return [meta for meta in found if meta.get("training") == training]


def test_run_r_starts_from_regular_network_r_and_never_joins_the_deep_ensemble(checkpoints, run):
    assert "regular member" not in run(f"train fge {TOY} --epochs 2 --members 2").err
    assert all(map(same_weights, sorted(Path("models").rglob("*_run_?-1.pt")), checkpoints, strict=False))
    run(f"train vi {TOY} --epochs 1 --lr 1e-9 --run 3")
    saved, parent = torch.load(next(Path("models").glob("toy-BayesConvNet-*-3.pt"))), torch.load(checkpoints[2])
    torch.testing.assert_close(saved["state_dict"]["features.4.weight"], parent["state_dict"]["features.4.weight"])
    assert (saved["meta"]["cost"]["epochs"], saved["meta"]["cost"]["parent"]["epochs"]) == (1, 6)
    assert "from 3 checkpoints" in run("eval deepens --dataset toy.npz").err


def test_a_missing_member_joins_the_networks_that_are_there(checkpoints, run):
    run(f"train vi {TOY} --epochs 1 --run 4")
    assert len({meta["recipe_id"] for meta in metas("regular")}) == 1
    assert [meta["member"] for meta in metas("regular")] == [1, 2, 3, 4]


def test_a_trial_trains_a_brief_parent_which_a_full_run_passes_over(run, refuses):
    save_dataset("toy.npz")
    run(f"train vi {TOY} --epochs 2 --tag trial")
    (brief,) = metas("regular")
    assert brief["recipe"]["epochs"] == 2
    assert "(epochs 300," in run(f"train vi {TOY} --dry_run").err
    assert "(epochs 2," in run(f"train vi {TOY} --dry_run --parent_tag {brief['tag']}").err
    assert len(list(Path("models").rglob("*.pt"))) == 2

    run(f"train regular {TOY} --epochs 11 --tag longer --flip yes")
    report = run(f"train vi {TOY} --dry_run").err
    assert ("regular networks of tag longer" in report, "augmentation mirrors" in report) == (True, True)
    assert "(epochs 300," in run(f"train vi {TOY} --dry_run --flip no").err
    assert "(epochs 600," in run(f"train vi {TOY} --dry_run --train_size 100").err
    assert "Choose a --parent_tag: " in refuses(f"train vi {TOY} --epochs 1")
    assert "no 'lnger' among" in refuses(f"train vi {TOY} --parent_tag lnger")
    run(f"train vi {TOY} --epochs 2 --parent_tag longer")
    assert "never pooled" in refuses("eval vi --dataset toy.npz")


def test_a_network_without_metadata_is_a_parent(run, refuses):
    save_dataset("toy.npz")
    Path("models").mkdir()
    torch.save({"state_dict": lively("ConvNet", 4).state_dict()}, "models/toy-ConvNet-mine.pt")
    command = f"train fge {TOY} --epochs 1"
    assert "Give --image_size" in refuses(command)
    run(f"{command} --image_size 8 --mean 0.5 --std 0.2")
    assert same_weights("models/toy-ConvNet-mine.pt", next(Path("models").rglob("*_run_1-1.pt")))
    assert "run 2 has no network to start from" in refuses(f"{command} --image_size 8 --mean 0.5 --std 0.2 --run 2")
    torch.save(lively("ConvNet", 4, 1).state_dict(), "models/toy-ConvNet-earlier.pt")
    assert "what is now network 1" in refuses(f"{command} --image_size 8 --mean 0.5 --std 0.2 --run 2")


def test_a_trial_prefers_networks_of_the_default_recipe(run, monkeypatch):
    monkeypatch.setitem(regular.SHORT, "epochs", 11)
    monkeypatch.setitem(regular.FEWEST_STEPS, "short", 1)
    save_dataset("toy.npz")
    for flags in ("", "--epochs 2", "--epochs 3"):
        run(f"train regular --dataset toy.npz --model ConvNet {flags}")
    assert "(epochs 11," in run("train vi --dataset toy.npz --model ConvNet --epochs 2 --dry_run").err
