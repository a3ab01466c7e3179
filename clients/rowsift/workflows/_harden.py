"""`harden`: chooses rows like the variants that a model loses, and tests them on questions that had no part in that.

A variant is lost if the model gets it wrong although it gets the original right.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from rowsift._io.sources import listed, several
from rowsift._run.artifact import Artifact
from rowsift._run.run import Run
from rowsift._shared.records import dumps
from rowsift.errors import InputError
from rowsift.options import StrPath
from rowsift.results import BrittlenessSummary, HardenSummary, PrintedJob
from rowsift.workflows import _augment, _evaluation, _findings, _preparation, _robustness
from rowsift.workflows._comparisons import ArmComparer
from rowsift.workflows._configs import HardenConfig
from rowsift.workflows._evaluation import Benchmark
from rowsift.workflows._experiment import UNTRAINED, ArmSetup, Experiment
from rowsift.workflows._folder import OutputFolder
from rowsift.workflows._print_job import print_job
from rowsift.workflows._scoring import Scorer
from rowsift.workflows._screening import Screener
from rowsift.workflows._selection import SELECTED_FILE, Selection

_LOST_FILE = "lost.jsonl"
_BUILT_FILE = "variants.jsonl"
# What messages and the summary call the references.
_LOST_NAME = "lost variants"
# How many lost variants the summary shows.
_SHOWN_VARIANTS = 10


@dataclass(frozen=True, kw_only=True)
class HardenInputs:
    """What `harden` works with, once the user's inputs are read and checked."""

    setup: ArmSetup
    scorer: Scorer
    pool: Artifact
    # The first benchmark, and its two sides: the questions that are searched for lost variants, and the rest.
    benchmark: Benchmark
    searched: Benchmark
    held_out: Benchmark
    other_benchmarks: Sequence[Benchmark]
    # None if the variants are still to be built.
    given_variants: Benchmark | None


def harden(run: Run, config: HardenConfig, output: StrPath | None) -> HardenSummary | PrintedJob:
    """Find the variants that a model loses, choose rows like them, test those by training, and write the findings."""
    options = config.options
    file_names = [SELECTED_FILE, _LOST_FILE]
    if options["variants"] is None:
        file_names.append(_BUILT_FILE)
    folder = OutputFolder(output, file_names, config, [options["variants"]])
    if config.print_job:
        return print_job(run, "harden", config, folder, lambda: prepare(run, config))
    inputs = prepare(run, config)
    with folder.start(run, "harden", config):
        return _choose_and_test(run, config, inputs, folder)


def _choose_and_test(run: Run, config: HardenConfig, inputs: HardenInputs, folder: OutputFolder) -> HardenSummary:
    """Find the lost variants, choose rows like them, test those, and write the folder."""
    options = config.options

    # Get variants of every question, and keep them all out of the pool.
    built = None
    variants = inputs.given_variants
    if variants is None:
        built = _build_variants(run, config, inputs.benchmark)
        variants = _robustness.read_variants(run, inputs.benchmark, built, "built variants")
    pool_screener = Screener(
        inputs.setup, [inputs.benchmark, *inputs.other_benchmarks, variants], options["keep_leaks"]
    )
    screened_pool = pool_screener.screen_pool(run, inputs.pool, dedupe=options["dedupe"])
    held_out = inputs.held_out
    held_out_variants = _robustness.restrict_to(run, variants, held_out)
    tests = [held_out, held_out_variants, *inputs.other_benchmarks]

    # Choose rows, with the lost variants of the searched questions as references.
    comparer = ArmComparer(run, config)
    searched_variants = _robustness.restrict_to(run, variants, inputs.searched)
    lost, brittleness = _find_lost_variants(run, inputs.setup, comparer, inputs.searched, searched_variants)
    screened_lost = Screener(inputs.setup, tests, options["keep_leaks"]).screen_references(run, lost, _LOST_NAME)
    references = run.sample(screened_lost, options["max_references"], config.seed)
    selection = Selection(
        run, config, inputs.setup, inputs.scorer, pool=inputs.pool, screened_pool=screened_pool, references=references
    )

    # Train on them and on the controls. Accuracy on the held-out variants decides.
    arms = []
    comparisons = []
    robustness = None
    if options["train"] and not selection.keeps_all:
        # What is wrong with a benchmark shows on the untrained model, before hours go into scoring.
        Experiment(inputs.setup, [UNTRAINED], tests).execute(run)
        arms = selection.design_experiment(tests).execute(
            run, is_open=lambda arms: comparer.compare_variant_accuracy(arms, held_out, held_out_variants)["open"]
        )
        robustness = comparer.compare_robustness(arms, held_out, held_out_variants)
        comparisons = [robustness["ara"], *(comparer.compare(arms, other) for other in inputs.other_benchmarks)]

    # Report. The references are counted from all that were lost, and not only those that were used.
    reference_counts = _findings.describe_screened(_LOST_NAME, references)
    reference_counts["rows"] = len(lost)
    reference_counts["leaks"] = screened_lost.summary["leaks"]
    findings = selection.summarize(
        references=reference_counts, benchmark=held_out, arms=arms, comparisons=comparisons, robustness=robustness
    )
    summary: HardenSummary = {"workflow": "harden", **findings, "brittle": brittleness}
    arguments = selection.resolve_arguments(arms) | {"held_out": held_out.items.spec["held_out"]}
    files: dict[str, Artifact | str] = {SELECTED_FILE: selection.rows, _LOST_FILE: _format_lost_variants(lost)}
    if built:
        arguments["types"] = built.spec["types"]
        files[_BUILT_FILE] = built
    folder.write(run, summary, arguments, files)
    return summary


def prepare(run: Run, config: HardenConfig) -> HardenInputs:
    """Read every input, and find every mistake that can be found before a variant is built or answered."""
    options = config.options
    pool = run.read_dataset(config.pool, "pool")
    benchmark, *other_benchmarks = _preparation.read_benchmarks(run, several(config.benchmark), options)
    _robustness.check_has_answers(benchmark)
    searched, held_out = _evaluation.split_benchmark(run, benchmark, options["held_out"])
    given_variants = (
        None if options["variants"] is None else _robustness.read_variants(run, benchmark, options["variants"])
    )
    tests = [benchmark, *([given_variants] if given_variants else []), *(other_benchmarks if options["train"] else [])]
    setup = _preparation.read_arm_setup(run, config, pool, tests, names_benchmarks=True)
    scorer = _preparation.make_pool_scorer(run, config, setup)
    # Making a selection checks its settings. The questions stand in for the references, which are not known yet.
    Selection(run, config, setup, scorer, pool=pool, screened_pool=pool, references=searched.items)
    if given_variants is None:
        _augment.read_models(run, _variant_models(config), listed(options["types"]), options["backend"])
        if options["quantization"]:
            run.notice(
                "--quantization is not for the models that build variants. To quantise those, build the variants with "
                "`rowsift augment`, and give them in --variants."
            )
    return HardenInputs(
        setup=setup,
        scorer=scorer,
        pool=pool,
        benchmark=benchmark,
        searched=searched,
        held_out=held_out,
        other_benchmarks=other_benchmarks,
        given_variants=given_variants,
    )


def _variant_models(config: HardenConfig) -> _augment.VariantModels:
    options = config.options
    return _augment.VariantModels(
        shared=options["variant_model"], precision=options["precision"], shared_flag="--variant-model"
    )


def _build_variants(run: Run, config: HardenConfig, benchmark: Benchmark) -> Artifact:
    options = config.options
    built = _augment.write_variants(
        run,
        _variant_models(config),
        benchmark=benchmark.items,
        types=listed(options["types"]),
        limit=options["limit"],
        backend=options["backend"],
        seed=config.seed,
    )
    _augment.check_any_accepted(built, consequence="nothing can be lost")
    return built


def _find_lost_variants(
    run: Run, setup: ArmSetup, comparer: ArmComparer, originals: Benchmark, variants: Benchmark
) -> tuple[Artifact, BrittlenessSummary]:
    """Return the variants that the untrained model loses, and a summary of how it did."""
    (untrained,) = Experiment(setup, [UNTRAINED], [originals, variants]).execute(run)
    robustness = comparer.measure_robustness(untrained, originals, variants)
    (variant_set,) = robustness.summary["sets"]
    (figures,) = variant_set["models"]

    # Each pair is one variant with its original.
    known_pairs = [pair for pair in robustness.records() if pair["original_correct"]]
    lost_pairs = [pair for pair in known_pairs if not pair["variant_correct"]]
    known_questions = len({pair["original_row"] for pair in known_pairs})
    if not lost_pairs:
        raise InputError(
            f"The model answers {known_questions:,} of {figures['originals']:,} questions, and loses none of their "
            "variants, so there is nothing to choose rows by. Give more questions, or variants of other types."
        )
    lowest_accuracy, _ = figures["intervals"]["oa"]
    if lowest_accuracy <= variant_set["audit"]["all"]["chance"]:
        run.notice("The model is not clearly above chance on the originals, so some of its answers are luck.")

    hashes = variants.items._row_hashes()
    lost = run.filter(variants.items, (hashes[pair["row"]] for pair in lost_pairs))
    records = variants.items.records()
    pair_by_question = {pair["original_row"]: pair for pair in lost_pairs}
    shown_pairs = list(pair_by_question.values())[:_SHOWN_VARIANTS]
    return lost, {
        "originals": figures["originals"],
        "variants": figures["variants"],
        "metrics": figures["metrics"],
        "intervals": figures["intervals"],
        "known": known_questions,
        "lost": len(lost_pairs),
        "lost_by_type": dict(Counter(pair["type"] for pair in lost_pairs).most_common()),
        "examples": [records[pair["row"]] | {"choice": pair["choice"]} for pair in shown_pairs],
        "artifact": robustness.id,
    }


def _format_lost_variants(lost: Artifact) -> str:
    """Return the text of lost.jsonl."""
    lines = []
    for record in lost.records():
        # That number counts within the searched questions, and would mislead anyone who looked it up.
        record.pop("original_row", None)
        lines.append(f"{dumps(record)}\n")
    return "".join(lines)
