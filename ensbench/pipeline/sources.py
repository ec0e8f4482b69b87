"""Open one architecture's checkpoints for a method: load, check, prepare and tune."""

from collections.abc import Callable, Collection, Sequence
from copy import deepcopy
from dataclasses import asdict, replace
from functools import cached_property, partial

import numpy as np
import torch
from torch.nn.parameter import is_lazy

from ensbench import __version__
from ensbench.data.dataset import Dataset
from ensbench.data.feed import Feed
from ensbench.data.images import Images
from ensbench.engine.batch_size import select_batch_size
from ensbench.engine.devices import worker_count
from ensbench.engine.precision import list_evaluation_precisions
from ensbench.engine.prediction import Pass, Predictor, predict
from ensbench.engine.recipe import Setting
from ensbench.engine.runner import Runner
from ensbench.engine.seeding import seeded
from ensbench.engine.variants import Variants
from ensbench.errors import blaming
from ensbench.hashing import derive_seed, digest
from ensbench.methods.contract import Half, Method, Source, State
from ensbench.methods.regular import Regular
from ensbench.nets.catalog import Architecture, input_channels
from ensbench.nets.layers import fixed_layers, treatable_layers
from ensbench.nets.trial import check_output
from ensbench.options.benchmark import EvalOptions
from ensbench.pipeline.compatibility import check_compatible, read_training_images
from ensbench.pipeline.lineup import Member
from ensbench.pipeline.loading import Loader, fitted_weights
from ensbench.pipeline.precision_guard import PrecisionChoice, PrecisionGuard
from ensbench.pipeline.preprocessing import adapt_to_checkpoint, for_checkpoint
from ensbench.pipeline.trips import chunks
from ensbench.scoring.splits import split_halves
from ensbench.store.cache import Cache
from ensbench.store.discovery import Checkpoint

SPLIT_SEED = 0  # whatever --seed is, so that all methods are scored on the same halves


class Sources:
    """`example` stands for its pool, whose checkpoints share their classes, preprocessing and training data."""

    def __init__(
        self,
        method: Method,
        method_digest: str,
        options: EvalOptions,
        dataset: Dataset,
        architecture: Architecture,
        example: Checkpoint,
        device: torch.device,
    ) -> None:
        dataset, architecture = adapt_to_checkpoint(dataset, architecture, example)
        self.options, self.dataset, self.architecture = options, dataset, architecture
        self.example, self.method_digest = example, method_digest
        self.meta, self.cache = example.meta, Cache(options.cache_dir, options.cache_gb)
        self.device = device
        self.precisions = list_evaluation_precisions(device, options.precision)
        self.precision_mode = "auto" if len(self.precisions) > 1 else self.precisions[0]
        check_compatible(example, architecture, dataset)
        # A checkpoint without metadata is taken to follow the default recipe.
        examples, pretrained = (self.meta.train_size, self.meta.pretrained) if self.meta else (None, False)
        setting = Setting(dataset.name, architecture.name, examples, pretrained)
        self.method = method = method.settle(setting, options.aug_test)
        self.recipe = method.recipe.resolve(setting, self.meta.recipe if self.meta else {})
        channels = self.meta.preprocessing.channels if self.meta else max(dataset.test.channels, len(options.mean))
        with seeded(self.device, 0):
            self.plain = architecture.build(len(dataset.classes), channels).to(self.device).eval()
        channels, classes = input_channels(self.plain, channels), len(dataset.classes)
        lazy = any(map(is_lazy, self.plain.state_dict(keep_vars=True).values()))
        if not (self.meta or lazy) and method.recipe is Regular:  # a wrong architecture is the error to give first
            fitted_weights(example, self.plain, architecture.name, classes)
        self.preprocessing, self.origin = for_checkpoint(options, dataset, architecture, example, channels)
        with seeded(self.device, 0):
            with blaming(example.path):
                self.feed = self._feed(dataset.test)
                batch_size = options.batch_size or select_batch_size(device, self.preprocessing.size)
                self.runner = Runner(self.feed.head(2), self.precisions[-1], batch_size)
                if lazy:  # a first pass gives its layers their shapes
                    check_output(self.plain, self.runner.sample, classes)
                self.loader = Loader(self.plain, self.recipe, self.runner.sample, architecture.name, classes)
            self.loader.check(example)
        self.variants = self._create_variants()
        self.guard = PrecisionGuard(self.precisions, self.feed)
        network_key = [
            architecture.spec,
            architecture.source_digest,
            architecture.arguments,
            asdict(self.preprocessing),
        ]
        self.setting_key = [__version__, network_key, self.precision_mode, self.device.type]
        self.method_key = [method.name, method_digest, asdict(self.recipe)]
        self.states: dict[str, State] = {}

    def shrink(self) -> None:
        """Halves the batch, and lets go of all that can be made again."""
        runner = self.runner
        self.runner = replace(runner, batch_size=max(runner.batch_size // 2, 1), shrunk=2 * runner.shrunk)
        self.variants = self._create_variants()
        for _, feed in self.parts:
            feed.forget()

    def _create_variants(self) -> dict[str, Variants]:
        template = self.plain if self.method.does("weights") else self.loader.template
        return {name: Variants(replace(self.runner, precision=name), template) for name in self.precisions}

    @property
    def group_size(self) -> int:
        """How many members one call of the method's `members` may be given."""
        return 1 if self.options.aug_test else self.method.members_per_pass

    @property
    def modifies_network(self) -> bool:
        """False if a member is the checkpoint's own network."""
        return any(map(self.method.does, ("weights", "module", "members")))

    def fixed_layers(self, source: Source) -> dict[str, str]:
        """The types, by name, of the layers that a layerwise method leaves alone."""
        treated = self.method.treated(source)
        if treated is None and self.recipe.layerwise:
            treated = list(treatable_layers(deepcopy(self.plain), self.runner.sample))
        return {} if treated is None else fixed_layers(self.plain, treated)

    def _feed(self, images: Images, *, remembers: bool = True) -> Feed:
        return Feed(images, self.preprocessing, self.device, worker_count(self.options.num_workers), remembers)

    @cached_property
    def training(self) -> Feed:
        with blaming(f"{self.method.name} needs the training images"):
            return self._feed(read_training_images(self.dataset, self.meta), remembers=False)

    @cached_property
    def parts(self) -> list[tuple[np.ndarray, Feed]]:
        """The parts of the test set that are predicted apart: the first split's halves if the method tunes."""
        if not self.method.does("tune"):
            return [(np.arange(len(self.feed.images)), self.feed)]
        halves = split_halves(len(self.feed.images), 1, SPLIT_SEED)
        return [(half[0], self._feed(self.feed.images.subset(half[0]))) for half in halves]

    def key(self, member: Member) -> str:
        """Covers all that a member's predictions depend on, and no more: a plain network's are shared by all."""
        parts: list[object] = [self.setting_key, self.dataset.test.digest, member.checkpoint.digest]
        if self.options.aug_test or self.modifies_network:
            parts += [self._method_key(member), self.options.aug_test, self._seeds(member)(member.number)]
        return digest(parts)

    def _method_key(self, member: Member, ignored: Collection[str] = ()) -> list[object]:
        reads_training = self.method.does("prepare") or self.method.does("prepare_member")
        training = [self.training.images.digest, self.options.seed] if reads_training else None
        chosen = {name: value for name, value in asdict(self.method).items() if name not in ignored}
        return [self.setting_key, member.checkpoint.digest, self.method_key, chosen, training]

    def _seeds(self, member: Member) -> Callable[[int], int]:
        return lambda number: derive_seed(self.options.seed, self.method.name, member.repeat, member.turn, number)

    def augmentation(self, member: Member, part: int) -> int | None:
        return derive_seed(self._seeds(member)(member.number), "augment", part) if self.options.aug_test else None

    def bare(self, member: Member) -> Source:
        weights, state = self.loader.tensors(member.checkpoint)
        network = partial(self.loader.network, member.checkpoint)
        with_weights = partial(self.variants[self.runner.precision].fast, weights)
        return Source(network, self._seeds(member), self.runner, self.recipe, weights, state, with_weights)

    def _with_precision(self, source: Source, precision: str) -> Source:
        variants = self.variants[precision]
        return replace(source, runner=variants.runner, with_weights=partial(variants.fast, source.weights))

    def ready(
        self, member: Member, part: int, numbers: Sequence[int], precision: str, tuned: State | None = None
    ) -> Source:
        """Prepared for these members of a checkpoint, and tuned on the half that is not `part`."""
        source = self._with_precision(self._prepared(member), precision)
        if self.method.does("prepare_member"):
            states = {number: self._prepared_member(member, source, number) for number in numbers}
            source = replace(source, prepared_members=states)
        if self.method.does("tune"):
            source = replace(source, tuned=self.tuned(member, part) if tuned is None else tuned)
        return source

    def select_precision(self, member: Member, part: int, tuned: State | None = None) -> PrecisionChoice:
        """For all members of `member`'s checkpoint, from the first two, whose difference must survive the rounding."""
        if not self.modifies_network:
            return self._select_network_precision(member)

        def stack_members(source: Source, numbers: range) -> Predictor:
            predictors = [self.method.members(source, group) for group in chunks(numbers, self.group_size)]
            return lambda batch: torch.cat([predictor(batch) for predictor in predictors])

        def build_predictors(precision: str) -> tuple[Predictor, Predictor]:
            numbers = range(min(self.method.capacity(self.bare(member)) or 2, 2))
            source = self.ready(member, part, numbers, precision, tuned)
            reference = self._with_precision(source, self.runner.precision)
            return stack_members(source, numbers), stack_members(reference, numbers)

        return self.guard.select_precision((member.repeat, member.turn, part), build_predictors)

    def _select_network_precision(self, member: Member) -> PrecisionChoice:
        def build_predictor(precision: str) -> Predictor:
            network = self._with_precision(self.bare(member), precision).with_weights({})
            return lambda batch: network(batch.images)[None]

        return self.guard.select_precision(
            member.checkpoint.path,
            lambda precision: (build_predictor(precision), build_predictor(self.runner.precision)),
        )

    def _prepared(self, member: Member) -> Source:
        source, method = self.bare(member), self.method
        if not method.does("prepare"):
            return source
        # No repeat's seeds, since one result serves every repeat.
        shared = replace(source, seed=lambda number: derive_seed(self.options.seed, method.name, "prepare", number))
        key = digest("prepare", self._method_key(member, method.prepare_ignores))
        return replace(source, prepared=self._state(key, lambda: method.prepare(shared, self.training)))

    def _prepared_member(self, member: Member, source: Source, number: int) -> State:
        key = digest("prepare_member", self._method_key(member), source.seed(number), source.runner.precision)
        with seeded(self.device, source.seed(number)):
            return self.cache.state(key, lambda: self.method.prepare_member(source, number, self.training), self.device)

    def tuned(self, member: Member, part: int) -> State:
        feed, augmentation = self.parts[1 - part][1], self.augmentation(replace(member, number=-1), 1 - part)

        def on_half(predictor: Predictor, members: int) -> np.ndarray:
            return predict([Pass(predictor, members, augmentation)], feed, self.runner.batch_size)[0]

        def tune_method() -> State:
            source = self._prepared(member)
            if self.method.recipe is Regular:  # another recipe's checkpoint need not be a network that can be checked
                source = self._with_precision(source, self._select_network_precision(member).precision)
            return self.method.tune(source, Half(feed.images.labels.copy(), on_half))

        key = digest("tune", self._method_key(member), feed.images.digest, augmentation, self._seeds(member)(0))
        return self._state(key, tune_method)

    def _state(self, key: str, compute: Callable[[], State]) -> State:
        if key not in self.states:
            while len(self.states) >= 3:  # one checkpoint's: prepared, and tuned on either half
                del self.states[next(iter(self.states))]
            with seeded(self.device, derive_seed(self.options.seed, self.method.name, "state")), torch.enable_grad():
                self.states[key] = self.cache.state(key, compute, self.device)
        return self.states[key]
