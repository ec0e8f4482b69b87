"""The runs of one recipe: claim each, train or resume it, and write its checkpoints."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ensbench.data.feed import Feed
from ensbench.data.tensors import load_tensors
from ensbench.engine.devices import cpu_seats, device_name
from ensbench.engine.ranks import Ranks
from ensbench.engine.recipe import Recipe
from ensbench.engine.seeding import seeded
from ensbench.engine.training import Trainer
from ensbench.errors import EnsbenchError, blaming, reading
from ensbench.hashing import derive_seed
from ensbench.nets.catalog import Architecture
from ensbench.nets.trial import check_output
from ensbench.pipeline.loading import fitted_weights
from ensbench.store.checkpoints import Meta, read_checkpoint, save_checkpoint, save_tensors
from ensbench.store.discovery import Checkpoint, given_checkpoints
from ensbench.store.locks import claim_any
from ensbench.terminal import counted, progress, say

SECONDS_BETWEEN_SAVES = 60.0
MOST_TIME_SPENT_SAVING = 0.05  # SWAG's state can be gigabytes
SECONDS_BETWEEN_TRIES = 0.5


@dataclass(frozen=True)
class Job:
    folder: Path
    architecture: Architecture
    recipe: Recipe
    feed: Feed
    precision: str
    meta: Meta  # what all members share
    existing: list[Checkpoint]  # of this recipe, when the launch began
    ranks: Ranks  # that share each batch. The leader claims the runs and writes them.
    parent: Job | list[Checkpoint] | None = None  # the regular networks that it starts from: ours, or published

    def finished(self) -> dict[int, Path]:
        """The last checkpoint of each member that existed when the launch began."""
        metas = ((checkpoint.meta, checkpoint.path) for checkpoint in self.existing)
        return {own.member: path for own, path in metas if own and own.final and own.seed == self.meta.seed}

    def ensure(self, members: Sequence[int], *, alone: bool = True) -> list[Path]:
        """Each member's last checkpoint, once they all exist. Unless it is `alone`, waiting for others is no news."""
        done = self.finished()
        pending = [member for member in members if member not in done]
        starts, waiting = self._starts(pending, alone), not alone
        while pending:
            for member in pending:
                with self._claim(member) as claimed:
                    if claimed:
                        path = self.ranks.from_leader(partial(self._finished_by_another, member))
                        done[member] = path or self._train(member, starts.get(member))
            pending = [member for member in pending if member not in done]
            if pending:  # if the launch that holds one dies, its lock is freed and this one resumes its work
                if not waiting:
                    say(f"waiting for {counted(len(pending), 'member')} while other launches train")
                waiting = True
                time.sleep(SECONDS_BETWEEN_TRIES)
        for member in members if self.ranks.leads else ():
            with suppress(OSError):  # none is left unless a run was killed as it ended, and the folder may be read-only
                self._working_file(member, "resume").unlink()
        return [done[member] for member in members]

    def _starts(self, members: list[int], alone: bool) -> dict[int, Checkpoint]:
        if isinstance(self.parent, Job):
            paths = self.parent.ensure(members, alone=alone)
            return dict(zip(members, given_checkpoints(paths, "regular"), strict=True))
        if not self.parent:
            return {}
        digests = {number: checkpoint.digest for number, checkpoint in enumerate(self.parent, 1)}
        for run in self.existing:  # networks without metadata are numbered by name, so a new file can renumber them
            if run.meta and run.meta.cost["parent"]["weights"] != digests.get(run.meta.member):
                raise EnsbenchError(
                    f"{run.path}: did not start from what is now network {run.meta.member}. "
                    "Name new networks so that they sort last, or use another --models_dir"
                )
        if beyond := [member for member in members if not 1 <= member <= len(self.parent)]:
            raise EnsbenchError(
                f"run {beyond[0]} has no network to start from: they are numbered 1 to {len(self.parent)}"
            )
        return {member: self.parent[member - 1] for member in members}

    def _finished_by_another(self, member: int) -> Path | None:
        paths = [self._path(member, 0)] if not self.recipe.snapshots else self._path(member, 1).parent.glob("*.pt")
        for path in filter(Path.exists, paths):
            meta = read_checkpoint(path)[1]
            if meta is None or meta.recipe_id != self.meta.recipe_id:
                raise tag_taken(path, self.meta.tag)
            if meta.final:
                return path
        return None

    def _run_name(self, member: int) -> str:
        meta = self.meta
        return f"{meta.dataset}-{self.recipe.prefix}{meta.architecture}-{meta.tag}-seed{meta.seed}-{member}"

    def _path(self, member: int, snapshot: int) -> Path:
        if not snapshot:
            return self.folder / f"{self._run_name(member)}.pt"
        name = f"{self.meta.dataset}-{self.recipe.prefix}{self.meta.architecture}_run_{member}-{snapshot}.pt"
        return self.folder / self._run_name(member) / name

    def _working_file(self, member: int, suffix: str) -> Path:
        """Named by recipe and not by tag, so that a run is never resumed under another recipe."""
        return self.folder / ".training" / f"{self.meta.recipe_id}-seed{self.meta.seed}-{member}.{suffix}"

    @contextmanager
    def _claim(self, member: int) -> Iterator[bool]:
        """Launches that share cores take turns: spinning threads would slow them all a hundredfold, and fewer
        threads each would make the weights depend on who else was running."""
        turns = [self.folder / ".training" / f"{self.meta.recipe_id}-{seat}.lock" for seat in cpu_seats()]
        turn = (
            claim_any(turns) if self.feed.device.type == "cpu" and self.ranks.leads else nullcontext(self.ranks.leads)
        )
        with turn as seated, claim_any([self._working_file(member, "lock")] if seated else []) as claimed:
            yield self.ranks.from_leader(lambda: claimed)

    def _train(self, member: int, start: Checkpoint | None) -> Path:
        label, resume_file = f"{self.meta.training} member {member}", self._working_file(member, "resume")
        trainer = self._trainer(member, start)
        kept = self._resume(trainer, member)
        self.ranks.agree(view_of_the_models_folder=trainer.run.epoch)
        if trainer.run.epoch:
            say(f"{label}: resuming after epoch {trainer.run.epoch}")

        def keep(*, final: bool) -> None:
            nonlocal kept
            kept += self.recipe.snapshots
            meta = replace(self.meta, member=member, snapshot=kept, final=final, cost=self._cost(trainer, start))
            if self.ranks.leads:
                state = self.recipe.kept_state(trainer.run)
                save_checkpoint(self._path(member, kept), trainer.run.network, meta, state)

        if self.recipe.keeps_start and not trainer.run.epoch:
            keep(final=False)
        next_save = time.monotonic() + SECONDS_BETWEEN_SAVES
        with blaming(label), _naming_a_full_gpu(), progress(label, self.recipe.epochs, trainer.run.epoch) as advance:
            for epoch in trainer.epochs(advance):
                if epoch.last or (epoch.keep and self.recipe.snapshots):
                    keep(final=epoch.last)
                if self.ranks.leads and not epoch.last and (began := time.monotonic()) >= next_save:
                    save_tensors(resume_file, {"trainer": trainer.state_dict(), "kept": kept})
                    next_save = began + max(SECONDS_BETWEEN_SAVES, (time.monotonic() - began) / MOST_TIME_SPENT_SAVING)
        self.ranks.from_leader(lambda: resume_file.unlink(missing_ok=True))  # the others wait here for its files
        say(f"{label}: training loss {epoch.loss:.4f}, {trainer.seconds:.1f} s, {self._path(member, kept)}")
        return self._path(member, kept)

    def _resume(self, trainer: Trainer, member: int) -> int:
        """Returns how many snapshots the run has left so far. If any of those is gone, it starts again."""
        if not (path := self._working_file(member, "resume")).exists():
            return 0
        with reading(path, "a run to resume; delete it to start the member again"):
            saved = load_tensors(path, self.feed.device, strict=True)
            if not all(self._path(member, number + 1).exists() for number in range(saved["kept"])):
                return 0
            trainer.load_state_dict(saved["trainer"])
        return saved["kept"]

    def plain_network(self, *, pretrained: bool) -> nn.Module:
        classes = len(self.meta.classes)
        network = self.architecture.build(classes, self.meta.preprocessing.channels, pretrained=pretrained)
        with blaming(self.architecture.spec):
            check_output(network.to(self.feed.device).eval(), self.feed.head(2), classes)
        return network

    def _trainer(self, member: int, start: Checkpoint | None) -> Trainer:
        meta, seed = self.meta, derive_seed(self.meta.seed, "member", member)
        with seeded(self.feed.device, derive_seed(seed, "weights")):
            network = self.plain_network(pretrained=meta.pretrained and not start)
            if start:
                network.load_state_dict(fitted_weights(start, network, meta.architecture, len(meta.classes)))
            with blaming(self.architecture.spec):
                network = self.recipe.trained_form(network, self.feed.head(2))
        return Trainer(network, self.recipe, self.feed, seed, self.precision, self.ranks)

    def _cost(self, trainer: Trainer, start: Checkpoint | None) -> dict[str, Any]:
        spent = {"epochs": trainer.run.epoch, "steps": trainer.run.step, "seconds": round(trainer.seconds, 3)}
        cost = {**spent, "device": device_name(self.feed.device, self.ranks.size), "precision": self.precision}
        if start:
            cost["parent"] = {"weights": start.digest, "tag": start.tag, **(start.meta.cost if start.meta else {})}
        return cost


@contextmanager
def _naming_a_full_gpu() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as problem:  # a smaller batch would be another recipe
        raise EnsbenchError("out of GPU memory. Share the batch with torchrun, or lower --batch_size") from problem


def tag_taken(path: Path, tag: str) -> EnsbenchError:
    return EnsbenchError(f"{path}: has the tag {tag!r} but another recipe or data. Choose another --tag")
