"""`optimizer.layer_decay`: the nearer a layer is to the input, the more slowly it learns."""

from collections.abc import Sequence

from vit_jax.errors import UserError
from vit_jax.models.backbone import Backbone, ImageShape


def multipliers(
    decay: float, backbone: Backbone, image: ImageShape, names: Sequence[str]
) -> dict[str, float]:
    """For each parameter: 1 for the heads, `decay` for the last layer, its square for the one before, ...

    A part of the backbone that is in none of its `layer_groups` goes by when it is made. It joins the layer
    before it, as a ResNet's first norm joins its convolution. After the last layer it joins the heads.
    """
    groups = backbone.layer_groups(image)
    for group in groups:
        if not any(_is_inside(name, f"backbone/{layer}") for layer in group for name in names):
            raise UserError(
                f"optimizer.layer_decay follows {type(backbone).__name__}.layers_by_depth, which names"
                f" {', '.join(group)}, but that has no parameters."
            )
    declared = {layer: depth for depth, group in enumerate(groups) for layer in group}
    depths, reached, top = dict(declared), 0, len(groups)
    for part in Backbone.layers_by_depth(backbone, image):  # All its parts, in the order of their making.
        inside = [depth for layer, depth in declared.items() if _is_inside(layer, part)]
        depths.setdefault(part, min(inside, default=reached))
        if inside:
            reached = top if max(inside) == top - 1 else max(inside)

    def depth_of(name: str) -> int:
        holders = [part for part in depths if _is_inside(name, f"backbone/{part}")]
        return depths[max(holders, key=len)] if holders else top

    return {name: decay ** (top - depth_of(name)) for name in names}


def _is_inside(name: str, part: str) -> bool:
    return f"{name}/".startswith(f"{part}/")
