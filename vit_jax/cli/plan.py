"""`vit-jax plan`"""

import argparse
from typing import Any

from vit_jax.cli import flags

GIB = 2**30
_BASES = {
    "compiler": "compiler estimates, not measurements",
    "rough": "rough estimates from counted FLOPs and bytes, not measurements",
}
Rows = dict[str, list[str]]  # Lines, by their heading.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_config(parser)
    parser.add_argument("--tpu", required=True, help="a v3, v4, v5e, v5p, v6e or v7 slice, such as v5e-256")
    parser.add_argument(
        "--inference", action="store_true", help="plan the forward pass and its largest batch"
    )
    parser.add_argument(
        "--no_search", action="store_true", help="plan only the given settings, whether or not they fit"
    )
    parser.add_argument(
        "--basis",
        choices=("auto", "compiler", "rough"),
        default="auto",
        help="the TPU compiler (minutes), or counted work (seconds); auto is the compiler if it is installed",
    )
    flags.add_json(parser)


def run(args: argparse.Namespace) -> None:
    from vit_jax import configs
    from vit_jax.experiment import plan

    config = configs.load_config(args.config, args.overrides)
    if args.inference:
        report = plan.plan_inference(config, args.tpu, find_largest=not args.no_search, basis=args.basis)
    else:
        report = plan.plan_training(config, args.tpu, find_fit=not args.no_search, basis=args.basis)
    flags.print_result(args, report, describe(report))


def describe(report: dict[str, Any]) -> str:
    basis = _BASES.get(report["basis"], report["basis"])  # A saved report may have the words themselves.
    title = f"{report['model']} on {report['tpu']} ({report['chips']} chips). These are {basis}."
    sections = [title, _table(report)]
    if suggestion := report.get("suggestion"):
        sections += [f"The cheapest settings found that fit:\n  {suggestion['flags']}", _table(suggestion)]
    elif "suggestion" in report:
        sections.append(
            "No sharding, remat or microbatch fits. Use a larger slice, or a smaller batch_size or"
            " image_size: a microbatch shrinks the activations, but the whole batch's pixels stay in memory."
        )
    if largest := report.get("largest_batch"):
        sections.append(
            f"The largest batch that fits is about {largest['batch_size']:,}"
            f" ({largest['batch_size'] // largest['chips']:,} a chip),"
            f" at {largest['images_per_second']:,.0f} images/s."
        )
    elif "largest_batch" in report:
        sections.append("Not even one image a device fits. Shard the weights with --config.mesh.fsdp.")
    if report["basis"] == "rough":
        sections.append(
            "A rough plan can be out by a third, so a step near the memory limit may go either way. For the"
            " compiler's estimate, install vit-jax's [tpu] extra on any x86-64 Linux machine."
        )
    return "\n\n".join(sections)


def _table(report: dict[str, Any]) -> str:
    """A heading is shown only beside the first of its lines."""
    rows = _memory(report) | (_speed(report) | _run(report) if report["fits"] else {})
    return "\n".join(
        f"{'' if number else heading:<13}{line}"
        for heading, lines in rows.items()
        for number, line in enumerate(lines)
    )


def _memory(report: dict[str, Any]) -> Rows:
    mesh = ", ".join(f"{axis}={size}" for axis, size in report["mesh"].items())
    step = f"batch {report['batch_size']:,}"
    if "remat" in report:
        step += f", microbatch {report['microbatch_size']:,}, remat {report['remat']}"
    verdict, which = ("fits", "needs the most memory") if report["fits"] else ("does NOT fit", "does not fit")
    used, capacity = report["hbm_bytes"] / GIB, report["hbm_capacity_bytes"] / GIB
    parts = (f"{name.replace('_', ' ')} {n / GIB:.2f}" for name, n in report["hbm_breakdown"].items() if n)
    return {
        "phase": [f"the one with {report['phase']}, which {which}"] if "phase" in report else [],
        "step": [f"{step}; mesh {mesh}; {report['dtype']}, {report['attention']} attention"],
        "memory": [f"{verdict}: {used:.2f} of {capacity:.0f} GiB per device", ", ".join(parts)],
    }


def _speed(report: dict[str, Any]) -> Rows:
    compute = [f"{report['cycles_per_image']:,.0f} cycles per image on one chip"]
    if report["basis"] != "rough":
        parts = "XLA {xla:,.0f}, kernels {kernel:,.0f} (a lower bound), other copies {copy:,.0f}"
        compute.append(parts.format(**report["cycles_breakdown"]))
    traffic = [f"{kind} {size / 2**20:,.1f} MiB" for kind, size in report["collective_bytes"].items()]
    decoding = f"{report['images_per_second_per_host']:,.0f} images/s"
    decoding += f", {report['views']} views of each" if report.get("views", 1) > 1 else ""
    decoding += ", in the fastest phase" if "phases" in report else ""
    return {
        "compute": compute,
        "collectives": [
            f"{report['collective_cycles_per_image']:,.0f} cycles per image",
            f"each step a device sends {', '.join(traffic) or 'nothing'}",
        ],
        "speed": [
            f"{report['images_per_second']:,.0f} images/s, {1000 * report['step_seconds']:,.1f} ms per step,"
            f" {report['mfu']:.0%} of peak FLOP/s",
            f"{report['images_per_second_if_overlapped']:,.0f} images/s if collectives overlap compute fully",
        ],
        "input": [f"each of {report['hosts']} host(s) must decode {decoding}"],
        "caveat": report["caveats"],
    }


def _run(report: dict[str, Any]) -> Rows:
    return {
        "all phases": [
            f"{phase['share']:4.0%} of the steps at {phase['images_per_second']:,.0f} images/s in"
            f" {phase['hbm_bytes'] / GIB:.2f} GiB: " + (phase["changes"] or "the config's own values")
            for phase in report.get("phases", ())
        ],
        "run": [_length(report)] if "total_steps" in report else [],
        "costliest": [
            f"{item['cycles_per_image'] / report['cycles_per_image']:5.1%}  {item['name']}"
            for item in report["costliest"]
        ],
    }


def _length(report: dict[str, Any]) -> str:
    if report["total_steps"] is None:
        return "for its length and chip-hours, pass --config.data.num_examples"
    hours, chip_hours = (
        f"{x:,.0f}" if x >= 100 else f"{x:.2g}" if x < 1 else f"{x:.1f}"
        for x in (report["hours"], report["chip_hours"])
    )
    return f"{report['total_steps']:,} steps: {hours} hours, {chip_hours} chip-hours"
