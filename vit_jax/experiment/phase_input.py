"""The batches of a run's phases, one after another, in the run's one order of examples."""

import contextlib
import itertools
from collections.abc import Generator, Iterator, Sequence
from typing import Any

import numpy as np
from PIL import Image

from vit_jax import data
from vit_jax.data import images
from vit_jax.data.augment import on_host
from vit_jax.data.specs import Augmentation, Preprocessing
from vit_jax.experiment.build import Run
from vit_jax.training import feeding
from vit_jax.training.phases import Phase

_SMALL_SIDE = 64  # Up to here, resizing a whole batch by matmuls costs less than tf.data's overhead.


class PhaseInput:
    def __init__(self, split: Any, own: Preprocessing, **options: Any) -> None:
        """`own` is the config's preprocessing, and `options` are those of `train_batches`."""
        self._split, self._own, self._options = split, own, options

    @classmethod
    def of(cls, run: Run, split: Any, shuffle: str) -> "PhaseInput":
        """This host's share of the run's input."""
        recipe, share = run.recipe, feeding.host_share(run.learner.mesh)
        order = {"seed": recipe.seed, "shuffle": shuffle, "sampling": recipe.data.sampling}
        return cls(split, run.task.preprocessing, batch_size=recipe.batch_size, **order, **share)

    def chained(self, phases: Sequence[Phase], start_step: int) -> Generator[Any, None, None]:
        """From `start_step` to the run's end. Only one phase's pipeline is open at a time."""
        left = [phase for phase in phases if phase.stop > start_step] or phases[-1:]
        first = self.batches(left[0], start_step)  # Now, so that it fails or waits before the loop begins.
        if len(left) > 1:
            self._check(left)

        def generate() -> Generator[Any, None, None]:
            for phase in left:
                batches = first if phase is left[0] else self.batches(phase, phase.start)
                with contextlib.closing(batches):
                    yield from itertools.islice(batches, max(0, phase.stop - max(phase.start, start_step)))

        return generate()

    def _check(self, phases: Sequence[Phase]) -> None:
        """Makes a batch of each later pipeline that runs other code, so that none fails hours from now."""
        kinds: list[Any] = []
        for phase in phases:
            if (kind := self._kind(phase)) not in kinds and kinds:
                with contextlib.closing(self.batches(phase, 0)) as batches:
                    next(batches)
            kinds.append(kind)

    def _kind(self, phase: Phase) -> list[Any]:
        return [
            (operation.name, self._only_gathers(view))
            if operation.is_built_in
            else (operation.name, operation.config, size)
            for view, size in _sized_views(phase)
            for operation in view.host_operations()
        ]

    def batches(self, phase: Phase, start_step: int) -> Any:
        """Endless. The pipeline keeps the config's own size, so cached copies of photos serve every phase."""
        sized = _sized_views(phase)
        if phase.objective.task.preprocessing.size == self._own.size:
            return self._open([view for view, _ in sized], start_step)
        if all(self._only_gathers(view) and self._keeps_shape(size) for view, size in sized):
            whole = self._open([view for view, _ in sized], start_step)
            return _resized(whole, [size for _, size in sized], self._own.interpolation)
        return self._open([self._at_size(view, size) for view, size in sized], start_step)

    def _open(self, views: Sequence[Augmentation], start_step: int) -> Any:
        return data.train_batches(
            self._split, tuple(views), self._own, start_step=start_step, **self._options
        )

    def _at_size(self, view: Augmentation, size: tuple[int, int]) -> Augmentation:
        """The padding counts pixels at the config's own size, so it shifts by the same share at any size."""
        if view.size:
            return view
        padding = view.padding and max(1, round(view.padding * min(size) / min(self._own.size)))
        return view.replace(size=size, padding=padding)

    def _only_gathers(self, view: Augmentation) -> bool:
        """Whether the source is small arrays of the config's own size, which this view at most shifts."""
        if view.size or max(self._own.size) > _SMALL_SIDE or self._split.store.masks:
            return False
        if not all(isinstance(operation, on_host.NoCrop) for operation in view.host_operations()):
            return False
        store = self._split.store.as_arrays() or self._split.store
        return store.shape is not None and images.is_prepared(store.shape, self._own)

    def _keeps_shape(self, size: tuple[int, int]) -> bool:
        (height, width), squashes = self._own.size, self._own.resize == "squash"
        return squashes or size[0] * width == size[1] * height


def _sized_views(phase: Phase) -> list[tuple[Augmentation, tuple[int, int]]]:
    objective = phase.objective
    return [(view, view.preprocessing_from(objective.task.preprocessing).size) for view in objective.views]


def _resized(batches: Any, sizes: Sequence[tuple[int, int]], interpolation: str) -> Iterator[Any]:
    resizers: list[_Resizer] = []
    with contextlib.closing(batches):
        for batch in batches:
            pairs = zip(batch["views"], sizes, strict=True)
            resizers = resizers or [_Resizer(view.shape[1:], size, interpolation) for view, size in pairs]
            views = zip(resizers, batch["views"], strict=True)
            yield {**batch, "views": tuple(resize(view) for resize, view in views)}


class _Resizer:
    """Evaluation's resize, to within a level of rounding, for a whole batch."""

    def __init__(self, shape: tuple[int, ...], size: tuple[int, int], interpolation: str) -> None:
        resample = Image.Resampling["BOX" if interpolation == "area" else interpolation.upper()]
        down, across = (  # Resizing the identity gives the filter's weights.
            np.asarray(Image.fromarray(np.eye(old, dtype=np.float32)).resize((old, new), resample))
            for old, new in zip(shape, size, strict=False)
        )
        self._shape = (*size, shape[2])
        self._down, self._across = down, np.kron(across.T, np.eye(shape[2], dtype=np.float32))

    def __call__(self, pixels: np.ndarray) -> np.ndarray:
        rows = pixels.reshape(*pixels.shape[:2], -1).astype(np.float32)
        resized = self._down @ rows @ self._across
        return np.clip(resized + 0.5, 0, 255).astype(np.uint8).reshape(-1, *self._shape)
