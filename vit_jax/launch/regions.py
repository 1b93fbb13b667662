"""Whether the data is where the slice will be. Every epoch reads all of it, and Google bills each byte."""

import json
from collections.abc import Iterable

from vit_jax.errors import UserError
from vit_jax.launch.gcloud import CloudError, Command, Gcloud
from vit_jax.launch.request import Machines

REGION_FLAG = "--allow_other_region"
_PAIRS = {  # Dual-regions that Google names. It lists the regions of the others.
    "asia1": ("asia-northeast1", "asia-northeast2"),
    "eur4": ("europe-north1", "europe-west4"),
    "eur5": ("europe-west1", "europe-west2"),
    "eur7": ("europe-west2", "europe-west3"),
    "eur8": ("europe-west3", "europe-west6"),
    "nam4": ("us-central1", "us-east1"),
}


def describe_bucket_command(bucket: str) -> Command:
    fields = "--format=json(location,customPlacementConfig)"
    return ["storage", "buckets", "describe", bucket, "--raw", fields, "--quiet"]


def check_regions(machines: Machines, buckets: Iterable[str], gcloud: Gcloud) -> None:
    """A multi-region, such as US, is near no zone: reading from one is always billed."""
    places = {bucket: _places(bucket, gcloud) for bucket in buckets}
    far = {
        bucket: [zone for zone in machines.zones if machines.in_zone(zone).region not in where]
        for bucket, where in places.items()
    }
    problems = [
        f"{bucket} is in {' and '.join(places[bucket]).upper()}, not in the region of {' or '.join(zones)}."
        for bucket, zones in far.items()
        if zones
    ]
    if problems:
        near = [zone for zone in machines.zones if not any(zone in zones for zones in far.values())]
        cure = (
            f"Launch with --zone={','.join(near)}"
            if near
            else "Keep the data in a bucket of one region, and choose a zone in that region"
        )
        raise UserError(
            f"{' '.join(problems)} Google would bill every byte that the workers read, in every epoch. "
            f"{cure}, or add {REGION_FLAG} to accept the cost."
        )


def _places(bucket: str, gcloud: Gcloud) -> list[str]:
    try:
        described = json.loads(gcloud.run(describe_bucket_command(bucket))) or {}
    except (CloudError, json.JSONDecodeError) as error:
        raise UserError(
            f"Cannot tell whether {bucket} is in the slice's region, outside which every read is billed. "
            f"To launch without knowing, add {REGION_FLAG}. gcloud says: {error}"
        ) from None
    location = described.get("location", "an unknown place").lower()
    listed = described.get("customPlacementConfig", {}).get("dataLocations", [])
    # A bucket in one zone lists that zone, and has its region as its location.
    return [place.lower() for place in listed] if len(listed) > 1 else [*_PAIRS.get(location, [location])]
