"""`train`: starts, resumes or recognises as finished the run in a workdir."""

import contextlib
import dataclasses
import logging
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np

from vit_jax import configs, faults, lock, logs, measures, migrations, outputs, storage, trees, weights
from vit_jax.data import Source, choose_shuffle, sources
from vit_jax.errors import UserError
from vit_jax.experiment import build, description, evaluators, heads, inputs, remembering
from vit_jax.experiment.build import Run
from vit_jax.experiment.phase_input import PhaseInput
from vit_jax.experiment.recipe import Recipe, read_recipe
from vit_jax.planning import memory
from vit_jax.runtime import checkpoints, compilation, hosts, stored_weights
from vit_jax.runtime.record import Decisions, RunRecord, settle
from vit_jax.runtime.reporting.callbacks import Callback
from vit_jax.runtime.workdir import Workdir
from vit_jax.training import capacity, feeding, optimizers, sharding
from vit_jax.training.loop import Loop, check_listeners
from vit_jax.training.loop_spec import LoopSpec
from vit_jax.training.phases import Compiler
from vit_jax.training.state import TrainState

log = logging.getLogger(__name__)


def train(
    config: Any,
    workdir: storage.PathLike,
    *,
    data: Any = None,
    callbacks: Iterable[Callback] = (),
    overwrite: bool = False,
) -> dict[str, Any]:
    """Runs `config` (a ConfigDict or a config's name) to its end, and returns what summary.json holds.

    A workdir with checkpoints is resumed, and a finished one is left as it is. Files in the way that no
    run of ours wrote are replaced only with `overwrite`.

    `data` takes the place of `data.source`. It maps "train", "validation" and "test" to anything with
    `__len__` and `__getitem__` that gives `(image, label)` or `{"image": ..., "label": ...}`.

    Each of `callbacks`, a function or a CLU `MetricWriter`, is called on the lead host with each logged row.
    """
    logs.show()
    if data is not None:
        config = configs.load_config(config, {"data.source": sources.FROM_PYTHON})
    recipe, folder = read_recipe(config), Workdir(workdir)
    if not recipe.data.source:  # Said before any weights are downloaded.
        raise UserError(
            "This config needs your data: pass --config.data.source=FOLDER, or tfds:NAME."
            " In Python, data= works too."
        )
    compilation.enable_cache()
    hosts.check_same({**inputs.flat(recipe.values), **description.versions(), "workdir": str(folder)})
    listeners = check_listeners(recipe.loop, callbacks)
    mesh = sharding.create_mesh(recipe.mesh)
    recipe.microbatches(sharding.batch_shards(mesh))

    with faults.explained(folder), contextlib.ExitStack() as stack:
        # Take the workdir, and see what its run has decided.
        in_the_way = hosts.on_lead(lambda: [str(path) for path in folder.check(overwrite=overwrite)])
        hosts.on_lead(lambda: stack.enter_context(lock.hold(folder.path)))
        hosts.check_shared(folder.path)
        latest = inputs.latest(folder)
        earlier = latest.run if latest else None
        if earlier and earlier.command == "fit":
            raise hosts.SharedUserError(
                f"{folder} was made by `vit-jax fit`, so it has no run to resume. To train on from it, use a"
                f" new --workdir with --config.init_from={folder}."
            )
        kept = migrations.kept_values(earlier.config, recipe.values) if earlier else {}
        if kept and not recipe.given_keys & kept.keys():
            recipe = read_recipe(configs.load_config(config, kept))
        initial = build.read_initial_weights(recipe) if recipe.init_from and not earlier else None
        if initial:
            initial.settled(recipe.preprocess_changes).require("images")
        inherited = stored_weights.architecture(initial.spec, initial.preprocessing) if initial else None
        decided = earlier.decisions if earlier else Decisions(inherited)
        base_model, base_preprocessing = (
            stored_weights.rebuild(decided.inherited, folder.path) if decided.inherited else (None, None)
        )

        # Open the inputs. A result belongs to them, so they are compared before it is handed back.
        may_compete = "auto" if recipe.fit_head and "keep_best" not in recipe.set_keys else False
        head_competes = settle(may_compete, decided.head_competes, lambda: True)
        source = inputs.open_source(recipe, base_preprocessing, earlier, data, need_validation=head_competes)
        recipe = recipe.with_default_loss(
            source.multi_label, None if decided.loss == "auto" else decided.loss
        )
        of_initial = inputs.checksum_of(initial) if initial else None
        checksums, holder = inputs.checksums(recipe, source, earlier, of_initial), f"{folder} holds a run"
        changes = (
            inputs.changed_keys(recipe, earlier) + inputs.changed_inputs(recipe, checksums, earlier)
            if earlier
            else []
        )
        if decided.head_competes is True and not head_competes and not recipe.loop.keep_best:
            changes.insert(0, "keep_best: was on because of fit_head, is now False")
        finished = latest and earlier and hosts.on_lead(lambda: _summary_if_finished(folder, latest.step))
        if earlier and (changes or not finished):
            changes += _changed_shares(earlier, source)
        is_changed = inputs.allow(changes, recipe, holder)
        if finished and not is_changed:
            if hosts.on_lead(lambda: _is_whole(folder, finished)):
                log.info(f"{folder} has already finished.")
                return finished
            log.warning(
                f"{folder} has finished, but its last checkpoint cannot be read. Trying to recover it."
            )

        # Build the run.
        decided = _still_valid(decided, earlier, recipe, source, mesh)
        preprocessing = inputs.preprocessing_of(recipe, source, base_preprocessing, decided)
        facts = build.facts_of(recipe, recipe.model(base_model), preprocessing, source)
        recipe.check_unused_keys(facts.model)
        if initial:  # A run that has begun keeps the name that it began with.
            recipe.check_name(facts.model)
        run = build.build(recipe, facts, mesh, decided, verify=True)
        learner, split = run.learner, source.splits["train"]
        capacity.check_state(learner.abstract_state, learner.step.abstract_batch, learner.step.lower)
        shuffle = choose_shuffle(
            split,
            learner.objective.views,
            recipe.batch_size,
            settle(recipe.data.shuffle, decided.shuffle, lambda: "auto"),
            recipe.data.sampling,
        )
        frozen = trees.checksum(learner.frozen_weights) if learner.frozen_weights else None
        model = description.weights_of(run, source)
        if latest and not is_changed:
            inputs.allow(inputs.changed_parts(recipe, model, frozen, latest), recipe, holder)
        asked = "auto" if recipe.refit_head is None else recipe.refit_head
        refits_head = settle(asked, decided.refits_head, lambda: recipe.fit_head and recipe.is_balanced)
        refit = heads.refitting(run, source) if refits_head else None
        stack.enter_context(memory.out_of_memory_explained(learner.step))
        before = (
            remembering.inherited(initial, recipe, source) if initial else checkpoints.latest_seen(folder)
        )
        is_same = earlier and not is_changed
        seen = before if before and is_same else remembering.of_run(recipe, source, before)
        scored = remembering.to_score(source, seen)
        hooks = evaluators.create_hooks(run, scored, selects=recipe.loop.selects or head_competes)
        better = {metric: direction for hook in hooks for metric, direction in hook.better.items()}
        loop_spec = _with_selection(run, source, better) if head_competes else recipe.loop
        loop_spec.check_select_by(better)
        record = description.record_of(
            run,
            dataclasses.replace(
                run.decisions, head_competes=head_competes, refits_head=refits_head, shuffle=shuffle
            ),
            dataclasses.replace(checksums, frozen=frozen),
            better,
            select_by=loop_spec.select_by if loop_spec.selects else None,
        )
        # Each host has read the code, the data and the weights for itself.
        own = {"init_from": of_initial, **vars(record.inputs), **record.machine}
        hosts.check_same(
            inputs.flat(dataclasses.asdict(model) | own | {"decisions": dataclasses.asdict(record.decisions)})
        )
        log.info(description.opening(run, source))
        for caution in description.cautions(run):
            log.warning(caution)

        # Restore the state or make it, while the steps compile.
        hosts.on_lead(lambda: outputs.remove(map(storage.as_path, in_the_way)))
        compiler = stack.enter_context(contextlib.closing(Compiler()))
        compiler.begin_early([phase for phase in run.phases if not latest or phase.stop > latest.step])
        if restored := checkpoints.restore(folder, learner.abstract_state):
            state, record = _resume(run, restored[0], restored[1].run, record)
        else:
            state, fit = _start(run, scored, initial)
            record = dataclasses.replace(record, fit=fit)
        del initial, restored
        if (
            earlier
            and finished
            and is_changed
            and _is_over(int(state.step), facts.total_steps, loop_spec, earlier)
        ):
            raise hosts.SharedUserError(
                f"{folder} has finished, so no step would be trained with these changes, and its results"
                " would pass for theirs. Raise total_steps or early_stopping too, or use a new --workdir."
            )
        hosts.on_lead(lambda: folder.begin(recipe.as_stored()))

        # Train.
        rows = PhaseInput.of(run, split, shuffle).chained(run.phases, int(state.step))
        batches = stack.enter_context(contextlib.closing(feeding.prefetch(rows, mesh)))
        loop = Loop(
            run.phases,
            loop_spec,
            folder,
            hooks,
            model,
            seen,
            record,
            compiler,
            listeners,
            run.warmup_steps,
            recipe.fit_head,
            refit,
        )
        row, details = loop.run(state, batches)
        summary = description.summary(run, source, record, row)
        return hosts.on_lead(lambda: folder.finish(summary, details))


def _changed_shares(earlier: RunRecord, source: Source) -> list[str]:
    before, now = earlier.machine["hosts"], jax.process_count()
    if before == now or source.splits["train"].random_access:
        return []
    return [
        f"hosts: were {before}, are now {now}. Each reads its own share of this source, so this epoch may"
        f" repeat or miss examples. On {before} host(s) the run resumes exactly."
    ]


def _summary_if_finished(workdir: Workdir, latest_step: int) -> dict[str, Any] | None:
    if (summary := workdir.read_summary()) is None:
        return None
    counted = {"eval/count": int} if "eval/accuracy" in summary else {}
    storage.check_object(summary, workdir.summary, **{"step": int, "train/loss": int | float, **counted})
    if summary["best"]:
        storage.check_object(summary["best"], workdir.summary, step=int)
    return summary if summary["step"] == latest_step else None


def _is_whole(workdir: Workdir, summary: dict[str, Any]) -> bool:
    """Only the last checkpoint can be made again, from the one before."""
    best, last = summary["best"] and summary["best"]["step"], summary["step"]
    if best not in (None, last) and not checkpoints.is_sound(workdir.checkpoint(best)):
        raise UserError(
            f"{workdir} has finished, but the checkpoint that it selected, of step {best}, cannot be read."
            f" Use its last step as {workdir}@last, or train again in a new --workdir."
        )
    return checkpoints.is_sound(workdir.checkpoint(last))


def _is_over(step: int, total_steps: int, spec: LoopSpec, earlier: RunRecord) -> bool:
    """Whether a finished run would end again at once."""
    return step >= total_steps or 0 < (spec.early_stopping or 0) <= (earlier.config["early_stopping"] or 0)


def _still_valid(
    decided: Decisions, earlier: RunRecord | None, recipe: Recipe, source: Source, mesh: jax.sharding.Mesh
) -> Decisions:
    """A decision is open again once the data or the device that it was made for has changed."""
    if earlier and (earlier.inputs.data != source.fingerprint or recipe.data.sampling != "uniform"):
        decided = dataclasses.replace(decided, shuffle="auto")
    if earlier and earlier.machine.get("device") != mesh.devices.flat[0].device_kind:
        decided = dataclasses.replace(decided, dtype="auto", plain_attention=())
    return decided


def _with_selection(run: Run, source: Source, better: dict[str, str]) -> LoopSpec:
    """A run that starts from a fitted head selects by the head's own metric, so it never hands over less."""
    spec, metric = run.recipe.loop, f"validation/{measures.main(run.recipe.predicts, source.multi_label)}"
    if "select_by" in run.recipe.set_keys:
        metric = spec.select_by
    elif metric not in better or "validation" not in source.splits:
        return spec
    every = spec.eval_every or run.task.total_steps
    return dataclasses.replace(spec, keep_best=True, select_by=metric, eval_every=every)


def _start(
    run: Run, source: Source, initial: weights.Weights | None
) -> tuple[TrainState, dict[str, Any] | None]:
    """The first state and, with `fit_head`, the record of its head."""
    recipe, learner = run.recipe, run.learner
    if initial is None:
        return learner.init(recipe.seed), None
    if recipe.keep_head and initial.num_classes and initial.predicts != recipe.predicts:
        raise hosts.SharedUserError(
            f"The head of {initial.origin} predicts {initial.predicts}, and this run's {recipe.predicts}."
            " Set keep_head=False."
        )
    variables, report = weights.adapt(
        initial,
        learner.abstract_variables,
        run.task.model,
        recipe.image_size,
        keep_head=recipe.keep_head,
        class_names=learner.objective.class_names,
        parts=learner.objective.kept_parts,
        objective=recipe.values["objective"],
        given_keys=recipe.given_keys,
    )
    log.info(str(report))
    if run.task.model.lora_rank and (stuck := _new_but_frozen(run, report.new)):
        raise hosts.SharedUserError(
            f"model.lora_rank freezes the backbone, but {recipe.init_from} has no weights for {stuck[0]}."
            f" To train that too, pass --config.optimizer.unfreeze={','.join(stuck)}."
        )
    record = None
    if recipe.keep_head and (units := run.task.units):
        variables["params"]["head"] = units.standardise(variables["params"]["head"])
    if recipe.fit_head:
        variables["params"]["head"], record = heads.first(run, source, variables, report.new)
    return learner.init(recipe.seed, variables), record


def _new_but_frozen(run: Run, new_parts: list[str]) -> list[str]:
    names, patterns = trees.flatten(run.learner.abstract_variables["params"]), run.recipe.optimizer.freeze
    unasked = run.learner.frozen - optimizers.matching(patterns, names, "optimizer.freeze")
    return [part for part in new_parts if any(f"{name}/".startswith(f"{part}/") for name in unasked)]


def _resume(
    run: Run, state: TrainState, stored: RunRecord | None, record: RunRecord
) -> tuple[TrainState, RunRecord]:
    """Carries over what the checkpoint remembers, and says what will differ from here on."""
    if stored is None:
        raise hosts.SharedUserError("The workdir's checkpoints are not those of a run. Use a new --workdir.")
    step, seed, before, now = int(state.step), run.recipe.seed, stored.machine, record.machine
    log.info(f"Resuming from step {step:,}.")
    if changed := [f"{key} {before.get(key)} -> {x}" for key, x in now.items() if before.get(key) != x]:
        log.info(f"Since the checkpoint: {', '.join(changed)}. Rounding may differ from an unbroken run's.")
    if int(state.seed) != seed:  # The input pipeline takes the recipe's, so the step's own draws must too.
        log.info(
            f"From step {step:,} on, the data's order, augmentation and dropout follow seed={seed}. The"
            f" weights so far come from seed={int(state.seed)}; an independent run needs a new --workdir."
        )
        state = state._replace(seed=sharding.place(np.uint32(seed), state.seed.sharding))
    progress = stored.progress
    if stored.inputs.data != record.inputs.data:  # Scores on other images are no measure for those to come.
        progress = dataclasses.replace(progress, best=None, evaluations_since_best=0)
    record = dataclasses.replace(record, progress=progress, fit=stored.fit, wandb_id=stored.wandb_id)
    return run.learner.completed(state), record
