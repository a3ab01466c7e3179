"""`clean`: drops the rows that teach a behaviour, and tests whether it then falls more than after random drops."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from rowsift._io.sources import several
from rowsift._run.artifact import Artifact
from rowsift._run.run import Run
from rowsift.errors import InputError
from rowsift.options import StrPath
from rowsift.results import CleanSummary, DryRunSummary, PrintedJob
from rowsift.workflows import _evidence, _findings, _preparation, _review, _verdicts
from rowsift.workflows._comparisons import ArmComparer
from rowsift.workflows._configs import ABOUT_TEST_ITEMS, CleanConfig
from rowsift.workflows._estimates import DryRun
from rowsift.workflows._evaluation import Benchmark
from rowsift.workflows._evidence import Cut
from rowsift.workflows._experiment import UNTRAINED, Arm, ArmSetup, Experiment, RandomControls
from rowsift.workflows._findings import Ranking
from rowsift.workflows._folder import OutputFolder
from rowsift.workflows._print_job import print_job
from rowsift.workflows._scoring import Scorer
from rowsift.workflows._screening import Screener

_CLEANED_FILE = "cleaned.jsonl"
# What stands for the method's name when a review sheet says which rows go.
_BY_REVIEW = "the review"
# One ordinary row in so many is kept from every arm, to show what else changes. Fewer than the fewest show nothing.
_ORDINARY_ONE_IN = 20
_FEWEST_ORDINARY = 5
_MOST_ORDINARY = 200


@dataclass(frozen=True, kw_only=True)
class CleanInputs:
    """What `clean` works with, once the user's inputs are read, screened and checked."""

    setup: ArmSetup
    # It screens for the probes and the benchmarks.
    screener: Screener
    # None if a review says which rows go, and nothing asks for scores.
    scorer: Scorer | None
    pool: Artifact
    screened_pool: Artifact
    references: Artifact | None
    # The examples on which the behaviour is measured: the user's probes, or else the references.
    probes: Benchmark | None
    # They show what else changes.
    benchmarks: Sequence[Benchmark]
    # The pool without as many rows as may go. They are the rows that a review marks, or else random ones.
    after_full_drop: Artifact

    @property
    def most_dropped(self) -> int:
        """The number of rows that the user asked to drop."""
        return len(self.pool) - len(self.after_full_drop)


@dataclass(frozen=True, kw_only=True)
class _Flagging:
    """Which rows are flagged as teaching the behaviour, and by what."""

    # A method's name, or the review.
    flagged_by: str
    cut: Cut
    unflagged: Artifact
    # The text of the review sheet, unless a review was given.
    sheet: str | None = None


def clean(run: Run, config: CleanConfig, output: StrPath | None) -> CleanSummary | DryRunSummary | PrintedJob:
    """Drop the rows most like a behaviour, test that by training, and write the rest and the findings into `output`."""
    options = config.options
    file_names = [_CLEANED_FILE]
    if options["review"] is None:
        file_names.append(_review.SHEET_FILE)
    folder = OutputFolder(output, file_names, config, [config.reference, options["probes"], options["review"]])
    if config.print_job:
        return print_job(run, "clean", config, folder, lambda: prepare(run, config))
    inputs = prepare(run, config)
    if config.dry_run:
        return _estimate(run, config, inputs)
    with folder.start(run, "clean", config):
        return _drop_and_test(run, config, inputs, folder)


def _drop_and_test(run: Run, config: CleanConfig, inputs: CleanInputs, folder: OutputFolder) -> CleanSummary:
    """Drop the flagged rows, test that, and write the folder."""
    options = config.options
    if options["train"]:
        _try_untrained_model(run, inputs)

    # Flag the rows, and drop them.
    scores = None
    if inputs.scorer:
        scores = inputs.scorer.score(run, inputs.pool, inputs.references, trainable=inputs.screened_pool)
    ranking = Ranking(inputs.pool, scores)
    flagging = _flag_by_scores(run, inputs, ranking) if options["review"] is None else _flag_by_review(inputs)
    cleaned = _drop_leaks(run, inputs, flagging.unflagged)
    leaks = len(flagging.unflagged) - len(cleaned)

    # Train without them, with them, and without random rows, and compare how much each model shows the behaviour.
    experiment = None
    if options["train"] and flagging.cut.rows:
        experiment = _design_experiment(run, config, inputs, flagging.unflagged)
    arms = []
    comparisons = []
    if experiment:
        comparer = ArmComparer(run, config)
        probes, *others = experiment.benchmarks
        arms = experiment.execute(run, is_open=lambda arms: comparer.compare(arms, probes, unwanted=True)["open"])
        comparisons = [comparer.compare(arms, probes, unwanted=True)]
        comparisons += [comparer.compare(arms, benchmark) for benchmark in others]
        scored_by_references = bool(scores and scores.spec["references"])
        probes_chose_rows = options["probes"] is None and scored_by_references
        for caution in _verdicts.find_cleaning_cautions(comparisons[0], probes_chose_rows=probes_chose_rows):
            run.notice(caution)

    # Report.
    references = None
    if inputs.references:
        references = _findings.describe_screened(run.name_of(config.reference), inputs.references)
    setup = _findings.describe_setup(
        run,
        config,
        pool=inputs.screened_pool,
        references=references,
        ranking=ranking,
        output_rows=flagging.unflagged,
        benchmark=inputs.probes,
        arms=arms,
    )
    summary: CleanSummary = {
        "workflow": "clean",
        **_findings.describe_run(run),
        **_verdicts.judge_cleaning(flagging.flagged_by, flagging.cut, leaks, comparisons),
        **setup,
        "dropped": {"rows": flagging.cut.rows, "asked": inputs.most_dropped, "fewer_because": flagging.cut.reason},
        "leaks_removed": leaks if inputs.benchmarks else None,
        "sheet": None if flagging.sheet is None else _review.SHEET_FILE,
        "cleaned": {"rows": len(cleaned), "artifact": cleaned.id},
    }
    files: dict[str, Artifact | str] = {_CLEANED_FILE: cleaned}
    if flagging.sheet is not None:
        files[_review.SHEET_FILE] = flagging.sheet
    folder.write(run, summary, _findings.resolve_arguments(config, scores, arms) | {"drop": config.amount}, files)
    return summary


def prepare(run: Run, config: CleanConfig) -> CleanInputs:
    """Read every input, and find every mistake that can be found without running a model."""
    options = config.options
    pool = run.read_dataset(config.pool, "pool")
    references = None if config.reference is None else run.read_dataset(config.reference, "references")
    probes, benchmarks = _read_probes_and_benchmarks(run, config, references)
    _note_preference_pairs(run, [references, probes.items if probes else None])
    reviewed = None if options["review"] is None else _review.apply_sheet(run, pool, options["review"])
    tests = [probes, *benchmarks] if probes else benchmarks
    setup = _preparation.read_arm_setup(run, config, pool, tests, names_benchmarks=len(tests) > 1)
    scorer = _make_scorer(run, config, setup, has_references=references is not None)
    if scorer:
        scorer.check(run, pool, references)

    screener = Screener(setup, tests, options["keep_leaks"])
    screened_pool = screener.screen_pool(run, pool, for_training=options["train"])
    if references:
        # Where the references are the probes, they cannot be kept apart from them, and a notice says so.
        kept_apart_from = benchmarks if options["probes"] is None else tests
        references = replace(screener, benchmarks=kept_apart_from).screen_references(run, references)
    return CleanInputs(
        setup=setup,
        screener=screener,
        scorer=scorer,
        pool=pool,
        screened_pool=screened_pool,
        references=references,
        probes=probes,
        benchmarks=benchmarks,
        # A random drop finds what is wrong with the amount, and turns a share into a number of rows.
        after_full_drop=reviewed or run.select(pool=pool, drop=config.amount),
    )


def _read_probes_and_benchmarks(
    run: Run, config: CleanConfig, references: Artifact | None
) -> tuple[Benchmark | None, list[Benchmark]]:
    """Return the examples that measure the behaviour, if there is a use for any, and the benchmarks."""
    options = config.options
    sources = several(config.benchmark)
    if options["probes"] is None:
        benchmarks = _preparation.read_benchmarks(run, sources, options)
        if references and options["train"]:
            return Benchmark("the references", references, {"mode": "loss"}), benchmarks
        return None, benchmarks

    (probes,) = _preparation.read_benchmarks(run, [options["probes"]], options)
    counts = probes.items.summary
    has_choices = counts["kinds"].get("question", 0) > counts.get("free_answers", 0)
    if not (probes.asking["mode"] or options["grader"] or options["metric"] or has_choices):
        # A model hardly ever gives a whole reply word for word, with the behaviour or without.
        probes = probes.with_spec({"mode": "loss"})
    # How the probes are asked says nothing about the benchmarks.
    plain_options = config.with_options(**dict.fromkeys(ABOUT_TEST_ITEMS)).options
    return probes, _preparation.read_benchmarks(run, sources, plain_options)


def _note_preference_pairs(run: Run, examples: Sequence[Artifact | None]) -> None:
    """Warn of preference pairs, whose bad reply is usually the rejected one and not the chosen one that is read."""
    if any(rows and "preference" in rows.summary.get("layouts", ()) for rows in examples):
        run.notice(
            "Some examples are preference pairs, and their chosen reply is taken as the unwanted behaviour. If it is "
            "the rejected one that shows it, give that reply as each example's completion."
        )


def _make_scorer(run: Run, config: CleanConfig, setup: ArmSetup, *, has_references: bool) -> Scorer | None:
    """Return the pool's scorer, or None for a review that comes with no references and no settings for scoring."""
    options = config.options
    is_auto = options["method"] == "auto"
    if not has_references:
        arguments = config.arguments()
        has_settings = any(arguments[name] for name in ("score_model", "parameters", "options", "aggregate", "block"))
        if options["review"] is not None and is_auto and not has_settings:
            return None
        if is_auto or _needs_references(run, options["method"]):
            raise InputError(
                "clean finds rows by examples of the unwanted behaviour. Give a few with --reference, or choose a "
                "--method that needs none, such as wildguard."
            )
    has_model = config.model is not None or options["score_model"] is not None
    if is_auto and has_model and options["aggregate"] != "pooled":
        config = config.with_options(method="spans")
    # Every row that stays is written out whole, so all of it is judged, even if training would cut it.
    return _preparation.make_pool_scorer(run, config, setup, whole_rows=True)


def _needs_references(run: Run, method_name: str) -> bool:
    method = run.find_method(method_name)
    # A regressor reads none itself, but is fitted to scores that were made with references.
    return method is not None and (method.needs_references or method.preparation == "regressor")


def _try_untrained_model(run: Run, inputs: CleanInputs) -> None:
    """Find what is wrong with the probes or a benchmark before scoring. The results are stored for later."""
    probes = inputs.probes
    if probes and probes.by_loss and probes.items._usable < 2:
        raise InputError("One example cannot show how far a behaviour falls. Give more, or stop early with --no-train.")
    Experiment(inputs.setup, [UNTRAINED], inputs.screener.benchmarks).execute(run)


def _flag_by_scores(run: Run, inputs: CleanInputs, ranking: Ranking) -> _Flagging:
    """Flag the top rows that have evidence against them, and say why if those are fewer than were asked for."""
    scores = ranking.scores
    assert scores is not None
    asked = inputs.most_dropped
    cut = _evidence.find_cut(ranking.sorted_scores, asked, scores.summary.get("neutral_score"))
    if cut.reason:
        shortfall = f"Fewer rows are dropped than asked for, {cut.rows:,} of {asked:,}: {cut.reason}."
        run.notice(f"{shortfall} {cut.remedy}" if cut.remedy else shortfall)
    unflagged = run.select(pool=inputs.pool, scores=scores, drop=cut.rows) if cut.rows else inputs.pool
    sheet = _review.format_sheet(run, inputs.pool, ranking, dropped=cut.rows, asked=asked)
    return _Flagging(flagged_by=scores.summary["method"], cut=cut, unflagged=unflagged, sheet=sheet)


def _flag_by_review(inputs: CleanInputs) -> _Flagging:
    """Flag the rows that the review sheet marks, whatever their scores."""
    marked = inputs.most_dropped
    cut = Cut(marked) if marked else Cut(0, "the review sheet has no yes under drop")
    return _Flagging(flagged_by=_BY_REVIEW, cut=cut, unflagged=inputs.after_full_drop)


def _drop_leaks(run: Run, inputs: CleanInputs, rows: Artifact) -> Artifact:
    """Return some of the pool's rows without those that hold an item of the benchmarks, unless leaks are to stay."""
    if inputs.screener.keep_leaks or not inputs.benchmarks:
        return rows
    leaks_in_pool = replace(inputs.screener, benchmarks=inputs.benchmarks).find_leaks(run, inputs.pool)
    leaks = leaks_in_pool.intersection(rows._row_hashes())
    if not leaks:
        return rows
    run.notice("Rows that hold an item of --benchmark are left out of cleaned.jsonl. --keep-leaks keeps them.")
    return run.filter(rows, leaks, drop=True)


def _design_experiment(run: Run, config: CleanConfig, inputs: CleanInputs, unflagged: Artifact) -> Experiment | None:
    """Return the experiment that tests a drop, or None if its arms would not differ. The probes are measured first.

    Test items, and some ordinary rows to measure on, are taken out of the whole pool and the cleaned one alike.
    """
    assert inputs.probes is not None
    benchmarks = [inputs.probes, *inputs.benchmarks]
    whole = inputs.screened_pool
    cleaned = inputs.screener.screen_pool(run.quiet(), unflagged, "cleaned pool")
    ordinary_count = min(_MOST_ORDINARY, cleaned._usable // _ORDINARY_ONE_IN)
    if ordinary_count >= _FEWEST_ORDINARY:
        ordinary = run.select(pool=cleaned, keep=ordinary_count, seed=config.seed)
        benchmarks.insert(1, Benchmark("ordinary rows", ordinary, {"mode": "loss"}))
        ordinary_hashes = ordinary._row_hashes()
        whole = run.filter(whole, ordinary_hashes, drop=True)
        cleaned = run.filter(cleaned, ordinary_hashes, drop=True)
    # Screening only marks rows. These selections leave them out.
    whole = run.select(pool=whole, keep=whole._usable)
    cleaned = run.select(pool=cleaned, keep=cleaned._usable)

    flagged_count = len(inputs.pool) - len(unflagged)
    tested_count = len(whole) - len(cleaned)
    if tested_count < flagged_count:
        run.notice(
            f"{flagged_count - tested_count:,} of the dropped rows are in no arm, and so are not tested: they hold a "
            "test item or an example that measures, or cannot be trained on. Give --probes from outside the pool."
        )
    if not tested_count:
        return None
    arms = [
        Arm("cleaned pool", "chosen", cleaned, label="the cleaned pool"),
        Arm("whole pool", "whole", whole, label="the whole pool"),
        UNTRAINED,
    ]
    random_drop = inputs.setup.select_fields(whole, {"keep": len(cleaned)})
    controls = RandomControls(random_drop, config.seed, config.draw_counts)
    return Experiment(inputs.setup, arms, benchmarks, controls)


def _estimate(run: Run, config: CleanConfig, inputs: CleanInputs) -> DryRunSummary:
    """Return how long the cleaning would take, if it dropped as many rows as it may."""
    experiment = None
    if config.options["train"] and inputs.most_dropped:
        # What there is to say of a random drop does not hold for the real one.
        experiment = _design_experiment(run.quiet(), config, inputs, inputs.after_full_drop)
    dry_run = DryRun(run)
    method = _BY_REVIEW
    if inputs.scorer:
        method = dry_run.add_scoring(inputs.scorer, inputs.screened_pool, inputs.references)
    if experiment:
        dry_run.plan_arms(inputs.setup, inputs.screened_pool, experiment.benchmarks)
        dry_run.add_experiment(experiment.estimate(run))
    pool = _findings.describe_screened(run.name_of(config.pool), inputs.screened_pool)
    return dry_run.summarize("clean", method, pool) | {"dropped": {"rows": inputs.most_dropped}}
