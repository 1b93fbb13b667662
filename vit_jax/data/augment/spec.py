"""The `augment.*` keys, and the built-in operations' names."""

import dataclasses
import itertools
from collections.abc import Iterable
from typing import Annotated, Any, Literal

from vit_jax.components import Between, Kind, Probability, Repeats, Section
from vit_jax.data.augment import on_device, on_host
from vit_jax.data.augment.base import Crop, DeviceOperation, HostOperation, OnHost
from vit_jax.data.preprocessing import Preprocessing
from vit_jax.errors import UserError, blamed


class _Operations(Kind):
    """A list in order. One that names no built-in follows them all, so that a recipe keeps its own."""

    def chosen(self, value: Any) -> tuple[str, ...]:
        names = super().chosen(value)
        return (*self.built_in, *names) if names and self.built_in.keys().isdisjoint(names) else names

    def cure(self, names: Iterable[str]) -> str:
        return f"add {' or '.join(names)} to {self.key}"


CROPS = Kind(
    "augment.crop",
    dict(none=on_host.NoCrop, inception=on_host.Inception, resize_crop=on_host.ResizeCrop, pad=on_host.Pad),
    Crop,
)
HOST_OPERATIONS = _Operations("augment.host", dict(randaugment=on_host.RandAugment), HostOperation)
DEVICE_OPERATIONS = _Operations(
    "augment.device",
    dict(
        flip=on_device.Flip,
        jitter=on_device.Jitter,
        greyscale=on_device.Greyscale,
        blur=on_device.Blur,
        solarise=on_device.Solarise,
        erase=on_device.Erase,
    ),
    DeviceOperation,
)


class Augmentation(Section):
    """How one training view is made. The defaults change nothing."""

    KINDS = (CROPS, HOST_OPERATIONS, DEVICE_OPERATIONS)

    crop: str = "none"  # How each training image is cropped. `none` resizes it as evaluation does.
    # The operations on the host after the crop, in order.
    host: tuple[str, ...] = tuple(HOST_OPERATIONS.built_in)
    # The operations on the device after those, in order.
    device: tuple[str, ...] = tuple(DEVICE_OPERATIONS.built_in)
    # The size of training images, if it is not `image_size`. It is given in the same way.
    size: object | None = None
    repeats: Repeats = 1  # Repeated augmentation: differently augmented copies of each image in a batch.
    fast_decode: Literal[False, True] = False  # Decode large JPEGs at reduced scale. It changes pixels.
    # The alpha of Mixup's Beta distribution, or 0 for none. The objective mixes the whole batch and its
    # labels.
    mixup: Annotated[float, Between(0)] = 0.0
    cutmix: Annotated[float, Between(0)] = 0.0  # The alpha of CutMix, or 0 for none.
    cutmix_share: Probability = 0.5  # The share of batches that get CutMix, when both are on.

    def __post_init__(self) -> None:
        if self.size is not None:
            sides = self.size if isinstance(self.size, tuple) else (self.size, self.size)
            if len(sides) != 2 or not all(type(side) is int and side > 0 for side in sides):
                raise UserError(
                    f"augment.size must be a number of pixels, or height and width, not {self.size!r}."
                )
            object.__setattr__(self, "size", sides)
        for kind in (HOST_OPERATIONS, DEVICE_OPERATIONS):
            names = [choice.name for choice in self.chosen(kind)]
            if twice := [name for name in names if names.count(name) > 1]:
                raise UserError(f"{kind.key} names {twice[0]} twice.")
        listed = [choice for choice in self.chosen(DEVICE_OPERATIONS) if choice.name in self.device]
        for first, second in itertools.pairwise(listed):
            if first.component.normalised and not second.component.normalised:
                raise UserError(
                    f"{first.name} works on the normalised image, so augment.device must list it after"
                    f" {second.name}."
                )

    def __getattr__(self, name: str) -> Any:
        """An objective that makes a view scales `padding` whatever the crop, so it must be a number."""
        return on_host.Pad.Config.padding if name == "padding" else super().__getattr__(name)

    @property
    def mixes(self) -> bool:
        return bool(self.mixup or self.cutmix)

    def idle_keys(self) -> dict[str, str]:
        off = " ".join(f"augment.{key}=1.0" for key in ("mixup", "cutmix") if not getattr(self, key))
        return super().idle_keys() | ({"cutmix_share": off} if off else {})

    def preprocessing_from(self, run: Preprocessing) -> Preprocessing:
        """The run's preprocessing at this view's size."""
        size: Any = self.size
        return dataclasses.replace(run, size=size) if size else run

    def check_size(self, run: Preprocessing) -> None:
        for operation in (*self.host_operations(), *self.device_operations()):
            operation.check_size(self.preprocessing_from(run).size)

    def check_masks(self) -> None:
        """Refuses whatever would move an image's pixels and leave its mask behind."""
        if self.mixes:
            raise UserError("Masks cannot be mixed; set augment.mixup=0 and augment.cutmix=0.")
        for operation in (*self.host_operations(), *self.device_operations()):
            if not operation.carries_masks:
                cure = (
                    "Set augment.randaugment_ops=0" if operation.is_built_in else "Give it a method on_mask"
                )
                raise UserError(
                    f"The augmentation {operation.name} cannot carry a mask with its image. {cure}."
                )

    def host_operations(self) -> list[OnHost]:
        """The crop, and then those that are switched on, in order."""
        return self._operations(CROPS) + self._operations(HOST_OPERATIONS)

    def device_operations(self) -> list[DeviceOperation]:
        return sorted(self._operations(DEVICE_OPERATIONS), key=lambda operation: operation.normalised)

    def _operations(self, kind: Kind) -> list[Any]:
        operations = []
        for name, component, config in self.chosen(kind):
            with blamed(f"The augmentation {name}", component):
                operations.append(component(config))
            operations[-1].name = name
        return [operation for operation in operations if operation.is_on]
