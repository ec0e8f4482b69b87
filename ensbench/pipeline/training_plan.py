"""From flags to a training job: its recipe, images and tag, and the regular networks that it starts from."""

import warnings
from dataclasses import asdict, dataclass, fields, replace
from functools import cached_property
from typing import Any

from ensbench import __version__
from ensbench.data.catalog import open_dataset
from ensbench.data.dataset import Dataset
from ensbench.data.feed import Feed
from ensbench.data.preprocessing import Preprocessing
from ensbench.engine.devices import worker_count
from ensbench.engine.precision import training_precision
from ensbench.engine.ranks import Ranks
from ensbench.engine.recipe import Recipe, Setting
from ensbench.engine.seeding import seeded
from ensbench.errors import EnsbenchError
from ensbench.hashing import digest
from ensbench.methods.catalog import METHODS, find_method
from ensbench.methods.regular import Regular
from ensbench.nets.catalog import Architecture, find_architecture, input_channels
from ensbench.options.benchmark import TrainOptions
from ensbench.pipeline.loading import attach_expected_shapes
from ensbench.pipeline.preprocessing import for_checkpoint, for_training
from ensbench.pipeline.training_job import Job, tag_taken
from ensbench.store.checkpoints import Meta
from ensbench.store.discovery import NO_METADATA_TAG, Checkpoint, find_checkpoints
from ensbench.store.files import check_name
from ensbench.store.pooling import pool
from ensbench.terminal import counted, say

TRAINING_SAMPLE = 64
TRIAL_EPOCHS = 10  # a run that is cut to this many or fewer is a trial


def plan(options: TrainOptions, hyperparameters: dict[str, Any], ranks: Ranks) -> Job:
    found, architecture = find_method(options.method, for_training=True), find_architecture(options.model)
    if options.pretrained:
        architecture = architecture.with_arguments(architecture.pretrained_arguments)
    dataset = open_dataset(options.dataset, options.data_path, options.train_size)
    images, kind = dataset.train, found.method.recipe
    if min(len(images), len(dataset.classes)) < 2:
        raise EnsbenchError(f"{options.dataset}: training needs at least 2 images and 2 classes")
    if unused := sorted(set(range(len(dataset.classes))) - set(images.labels.tolist())):
        warnings.warn(f"{options.dataset}: class {dataset.classes[unused[0]]} has no training image", stacklevel=2)
    with seeded(ranks.device, 0):
        channels = input_channels(architecture.build(len(dataset.classes), images.channels), images.channels)
    planner = _Planner(options, dataset, architecture, channels, ranks)

    recipe = resolve_recipe(kind, planner.setting, options, hyperparameters)
    own_code = found.recipe_digest
    if own_code and kind.name in {"regular", *METHODS}:  # or its checkpoints would pass for another's
        raise EnsbenchError(f"{options.method}: the recipe {kind.__name__} needs a name of its own")
    if recipe.starts_from_regular:
        parent, preprocessing = planner.parent()
        return planner.job(recipe, preprocessing, options.tag, own_code, parent)
    if options.parent_tag:
        raise EnsbenchError(f"--parent_tag is given, but this {kind.name} recipe does not start from a regular network")
    return planner.job(recipe, for_training(options, dataset, architecture, channels, kind.name), options.tag, own_code)


def resolve_recipe(kind: type[Recipe], setting: Setting, options: TrainOptions, own: dict[str, Any]) -> Recipe:
    return kind.resolve(setting, {field.name: getattr(options, field.name) for field in fields(Recipe)} | own)


@dataclass(frozen=True)
class _Planner:
    options: TrainOptions
    dataset: Dataset
    architecture: Architecture
    channels: int
    ranks: Ranks

    @cached_property
    def setting(self) -> Setting:
        return Setting(self.dataset.name, self.architecture.name, len(self.dataset.train), self.options.pretrained)

    def _neighbours(self, training: str) -> list[Checkpoint]:
        folder, dataset, architecture = self.options.models_dir, self.dataset.name, self.architecture.name
        return self.ranks.from_leader(lambda: find_checkpoints(folder, dataset, training, architecture))

    def _recipe_id(self, recipe: Recipe, preprocessing: Preprocessing, own_code: str = "", *parent: str) -> str:
        dataset, architecture, pretrained = self.dataset, self.architecture, self.options.pretrained
        model = [architecture.spec, architecture.source_digest, pretrained, *sorted(architecture.arguments.items())]
        if pretrained and architecture.spec.startswith("torchvision:densenet"):
            model.append("whole backbone")  # keeps them apart from those of 0.6.0, which loaded 4 convolutions
        inputs = preprocessing.get_identifying_fields()
        if pretrained and preprocessing.resize is None:  # stored ids name the library's filter, though none used it
            inputs["interpolation"] = architecture.library_input().get("interpolation", preprocessing.interpolation)
        return digest(
            [recipe.name, asdict(recipe), own_code, *parent],
            model,
            [dataset.name.lower(), len(dataset.classes), dataset.train.digest, inputs],
        )

    def job(
        self,
        recipe: Recipe,
        preprocessing: Preprocessing,
        tag: str | None = None,
        own_code: str = "",
        parent: Job | list[Checkpoint] | None = None,
    ) -> Job:
        options, dataset, architecture, images = self.options, self.dataset, self.architecture, self.dataset.train
        parent_id = [parent.meta.recipe_id if isinstance(parent, Job) else NO_METADATA_TAG] if parent else []
        recipe_id, neighbours = (
            self._recipe_id(recipe, preprocessing, own_code, *parent_id),
            self._neighbours(recipe.name),
        )
        existing = [checkpoint for checkpoint in neighbours if checkpoint.recipe_id == recipe_id]
        if not existing and options.flip == "auto" and not preprocessing.flip:
            flipped_id = self._recipe_id(recipe, replace(preprocessing, flip=True), own_code, *parent_id)
            if flipped := next((checkpoint for checkpoint in neighbours if checkpoint.recipe_id == flipped_id), None):
                say(f"the checkpoints of tag {flipped.tag} were trained with flips; give --flip yes to add to them")
        tag = check_name(tag or (existing[0].tag if existing else recipe_id[:8]), "--tag")
        for checkpoint in neighbours:
            if checkpoint.tag == tag and checkpoint.recipe_id != recipe_id:
                raise tag_taken(checkpoint.path, tag)
        if existing and all(checkpoint.tag != tag for checkpoint in existing):
            raise EnsbenchError(
                f"{existing[0].path}: this recipe already has the tag {existing[0].tag!r}. Use that, or none"
            )
        meta = Meta(
            dataset=check_name(dataset.name, "the data set's name"),
            classes=dataset.classes,
            train_data=images.digest,
            train_size=len(images),
            train_sample=images.subset(images.spread(TRAINING_SAMPLE)).fingerprints,
            architecture=architecture.name,
            model=architecture.spec,
            model_source=architecture.source_digest,
            pretrained=options.pretrained,
            preprocessing=preprocessing,
            training=recipe.name,
            recipe=asdict(recipe),
            recipe_id=recipe_id,
            tag=tag,
            seed=options.seed,
            package_version=__version__,
            model_arguments=architecture.arguments,
        )
        device = self.ranks.device
        feed = Feed(images, preprocessing, device, worker_count(options.num_workers))
        precision = training_precision(device, options.precision)
        self.ranks.agree(recipe_or_training_images=recipe_id, seed=options.seed, precision=precision)
        return Job(options.models_dir, architecture, recipe, feed, precision, meta, existing, self.ranks, parent)

    def parent(self) -> tuple[Job | list[Checkpoint], Preprocessing]:
        """The regular networks in the folder if they will do, and else a job that trains some.

        A trial takes any, or trains its own as briefly. A full run never builds on what a trial left behind.
        """
        options, wanted = self.options, [Regular.resolve(self.setting, {})]
        fewest = min(wanted[0].epochs, TRIAL_EPOCHS + 1)
        if options.epochs and options.epochs < fewest:
            wanted.append(Regular.resolve(self.setting, {"epochs": options.epochs, "batch_size": options.batch_size}))
            fewest = 1
        preprocessing = for_training(options, self.dataset, self.architecture, self.channels, "regular")
        found = self._neighbours("regular")
        kinds = {checkpoint.recipe_id: checkpoint for checkpoint in reversed(found)}
        kinds = {key: checkpoint for key, checkpoint in kinds.items() if self._can_start_from(checkpoint)}
        if options.parent_tag:
            chosen = [checkpoint for checkpoint in kinds.values() if checkpoint.tag == options.parent_tag]
        else:
            chosen = [each for each in kinds.values() if not each.meta or each.meta.recipe["epochs"] >= fewest]
            present = [recipe for recipe in wanted if self._recipe_id(recipe, preprocessing) in kinds]
            if present or not chosen:
                return self.job(present[0] if present else wanted[-1], preprocessing), preprocessing
        if len(chosen) != 1:
            tags = "; ".join(f"{each.tag} ({_length(each)})" for each in kinds.values()) or "there are none"
            problem = "several kinds of" if chosen else f"no {options.parent_tag!r} among the"
            raise EnsbenchError(
                f"{options.models_dir} has {problem} regular networks of this model and data. "
                f"Choose a --parent_tag: {tags}"
            )
        meta, preprocessing = chosen[0].meta, self._preprocessing_of(chosen[0])
        if meta:
            return self.job(Regular.resolve(self.setting, meta.recipe), preprocessing, meta.tag), preprocessing
        found = attach_expected_shapes(found, self.architecture.build(len(self.dataset.classes), self.channels))
        return [run[0] for run in pool(found, NO_METADATA_TAG)], preprocessing

    def _preprocessing_of(self, checkpoint: Checkpoint) -> Preprocessing:
        return for_checkpoint(self.options, self.dataset, self.architecture, checkpoint, self.channels)[0]

    def _can_start_from(self, checkpoint: Checkpoint) -> bool:
        """Whether it has these data and this model, and no flag asks for its images to be prepared otherwise."""
        if not (meta := checkpoint.meta):
            return not (self.options.train_size or self.options.pretrained)
        recipe = Regular.resolve(self.setting, meta.recipe)
        same_channels = meta.preprocessing.channels == self.channels
        return same_channels and meta.recipe_id == self._recipe_id(recipe, self._preprocessing_of(checkpoint))


def _length(checkpoint: Checkpoint) -> str:
    return counted(checkpoint.meta.recipe["epochs"], "epoch") if checkpoint.meta else "no metadata"
