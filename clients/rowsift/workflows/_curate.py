"""`curate`: chooses rows, and tests the choice against controls that are trained and measured in the same way."""

from collections.abc import Sequence
from dataclasses import dataclass

from rowsift._io.sources import several
from rowsift._run.run import Run
from rowsift.options import StrPath
from rowsift.results import CurateSummary, DryRunSummary, PrintedJob
from rowsift.workflows import _candidates, _evaluation, _findings, _preparation, _robustness
from rowsift.workflows._comparisons import ArmComparer
from rowsift.workflows._configs import CurateConfig
from rowsift.workflows._estimates import DryRun
from rowsift.workflows._evaluation import Benchmark
from rowsift.workflows._experiment import UNTRAINED, ArmSetup, Experiment
from rowsift.workflows._folder import OutputFolder
from rowsift.workflows._print_job import print_job
from rowsift.workflows._scoring import Scorer
from rowsift.workflows._screening import Screener
from rowsift.workflows._selection import SELECTED_FILE, Selection


@dataclass(frozen=True, kw_only=True)
class CurateInputs:
    """What a curation works with, once the user's inputs are read, screened and checked."""

    setup: ArmSetup
    # One for each candidate of --compare, and otherwise just one.
    selections: Sequence[Selection]
    # The items on which --compare picks its winner.
    tuning: Benchmark | None
    # The first benchmark decides the verdict, and any variants are of its items.
    benchmarks: Sequence[Benchmark]
    variants: Benchmark | None
    # False with --no-train. Keeping every row is no choice, and also leaves nothing to test.
    needs_training: bool

    @property
    def benchmarks_and_variants(self) -> list[Benchmark]:
        """All that the arms are measured on."""
        return [*self.benchmarks, self.variants] if self.variants else [*self.benchmarks]


def curate(run: Run, config: CurateConfig, output: StrPath | None) -> CurateSummary | DryRunSummary | PrintedJob:
    """Choose the best rows of a pool, test them by training, and write the rows and the findings into `output`."""
    folder = OutputFolder(output, [SELECTED_FILE], config, [config.reference, config.options["variants"]])
    if config.print_job:
        return print_job(run, "curate", config, folder, lambda: prepare(run, config))
    inputs = prepare(run, config)
    if config.dry_run:
        return _estimate(run, config, inputs)
    with folder.start(run, "curate", config):
        return _choose_and_test(run, config, inputs, folder)


def _choose_and_test(run: Run, config: CurateConfig, inputs: CurateInputs, folder: OutputFolder) -> CurateSummary:
    """Choose the rows, test them, and write the folder."""

    # What is wrong with a benchmark shows on the untrained model, before hours go into scoring.
    if inputs.needs_training:
        Experiment(inputs.setup, [UNTRAINED], inputs.benchmarks_and_variants).execute(run)

    # Choose the rows.
    comparer = ArmComparer(run, config)
    selection = inputs.selections[0]
    candidates = None
    if inputs.tuning:
        metric = comparer.metric_for(inputs.tuning)
        selection, candidates = _candidates.find_best(run, inputs.setup, inputs.selections, inputs.tuning, metric)

    # Train on them and on the controls, and compare the models.
    arms = []
    comparisons = []
    robustness = None
    if inputs.needs_training and not selection.keeps_all:
        deciding = inputs.benchmarks[0]
        experiment = selection.design_experiment(inputs.benchmarks_and_variants)
        arms = experiment.execute(run, is_open=lambda arms: comparer.compare(arms, deciding)["open"])
        comparisons = [comparer.compare(arms, benchmark) for benchmark in inputs.benchmarks]
        if inputs.variants:
            robustness = comparer.compare_robustness(arms, deciding, inputs.variants)

    # Report.
    references = None
    if selection.references:
        references = _findings.describe_screened(run.name_of(config.reference), selection.references)
    findings = selection.summarize(
        references=references,
        benchmark=inputs.benchmarks[0] if inputs.benchmarks else None,
        arms=arms,
        comparisons=comparisons,
        robustness=robustness,
        candidates=candidates,
    )
    summary: CurateSummary = {"workflow": "curate", **findings}
    arguments = _candidates.resolve_arguments(config, selection.resolve_arguments(arms))
    folder.write(run, summary, arguments, {SELECTED_FILE: selection.rows})
    return summary


def prepare(run: Run, config: CurateConfig) -> CurateInputs:
    """Read every input, and find every mistake that can be found without running a model."""
    options = config.options
    candidate_configs = _candidates.make_configs(config)

    pool = run.read_dataset(config.pool, "pool")
    references = None if config.reference is None else run.read_dataset(config.reference, "references")
    benchmarks = _preparation.read_benchmarks(run, several(config.benchmark), options)
    variants = (
        None if options["variants"] is None else _robustness.read_variants(run, benchmarks[0], options["variants"])
    )
    tests = [*benchmarks, variants] if variants else [*benchmarks]
    setup = _preparation.read_arm_setup(run, config, pool, tests, names_benchmarks=len(tests) > 1)
    scorers: dict[str, Scorer] = {}
    for candidate in candidate_configs:
        if candidate.options["method"] not in scorers:
            scorers[candidate.options["method"]] = _preparation.make_pool_scorer(run, candidate, setup)

    screener = Screener(setup, tests, options["keep_leaks"])
    screened_pool = screener.screen_pool(run, pool, dedupe=options["dedupe"])
    if references:
        references = screener.screen_references(run, references)
    selections = []
    for candidate in candidate_configs:
        scorer = scorers[candidate.options["method"]]
        selections.append(
            Selection(run, candidate, setup, scorer, pool=pool, screened_pool=screened_pool, references=references)
        )

    tuning = None
    if options["compare"]:
        tuning, benchmarks[0] = _evaluation.split_benchmark(run, benchmarks[0], options["held_out"])
        if variants:
            variants = _robustness.restrict_to(run, variants, benchmarks[0])
    return CurateInputs(
        setup=setup,
        selections=selections,
        tuning=tuning,
        benchmarks=benchmarks,
        variants=variants,
        needs_training=options["train"] and not all(selection.keeps_all for selection in selections),
    )


def _estimate(run: Run, config: CurateConfig, inputs: CurateInputs) -> DryRunSummary:
    """Return how long the curation would take. Any candidate may win, so the one with the most rows is taken to."""
    dry_run = DryRun(run)
    winner = max(inputs.selections, key=lambda selection: len(selection.random_rows))
    scorers = dict.fromkeys(selection.scorer for selection in inputs.selections)
    methods = {scorer: dry_run.add_scoring(scorer, winner.screened_pool, winner.references) for scorer in scorers}
    method = " or ".join(methods.values())
    if inputs.needs_training:
        dry_run.plan_arms(inputs.setup, winner.screened_pool, inputs.benchmarks_and_variants)
        experiment = winner.design_dry_run(method, inputs.benchmarks_and_variants)
        if inputs.tuning:
            losers = [selection for selection in inputs.selections if selection is not winner]
            experiment = _candidates.add_to_dry_run(experiment, losers, inputs.tuning)
        dry_run.add_experiment(experiment.estimate(run))
    pool = _findings.describe_screened(run.name_of(config.pool), winner.screened_pool)
    return dry_run.summarize("curate", method, pool) | {"selected": {"rows": len(winner.random_rows)}}
