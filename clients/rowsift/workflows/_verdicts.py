"""What an experiment found, in sentences: the verdict, and what a reader should know before acting on it.

In every list of comparisons the first decides, and the others can only show harm.
"""

from collections.abc import Iterator, Sequence
from statistics import mean

from rowsift._shared import figures
from rowsift._shared.draws import DRAW_COUNTS
from rowsift.results import (
    ArmComparisonSummary,
    ArmRole,
    ArmSummary,
    CandidatesSummary,
    DifferenceSummary,
    VariantComparisonSummary,
    VerdictFields,
)
from rowsift.workflows._evidence import Cut

# Arms whose tokens differ by more than this factor are no longer alike in all but their rows.
_UNEVEN_TOKENS = 2
# Nor are arms whose unparsed answers differ by more than this share of the items.
_UNEVEN_UNPARSED = 0.05
# Up to this share of a selection may be settled by ties before the verdict says so.
_FEW_TIED = 0.05
# What a sentence calls the arm that harm is measured against.
_BASELINE_NAMES = {"untrained": "no training", "whole": "the whole pool"}


# The verdict on a selection


def judge_selection(
    method: str,
    selected_rows: int,
    comparisons: Sequence[ArmComparisonSummary],
    robustness: VariantComparisonSummary | None = None,
    candidates: CandidatesSummary | None = None,
    *,
    tied_rows: int = 0,
) -> VerdictFields:
    """Return the verdict on the rows that a method chose. `tied_rows` of them were selected for their position."""
    rows = _describe_selected_rows(method, selected_rows, tied_rows)
    if not comparisons:
        return _verdict_without_test(f"Nothing was trained to test {rows}.")

    deciding, *others = comparisons
    sentences = [_describe_selection_result(rows, deciding)]
    if robustness and deciding is robustness["ara"]:
        others.insert(0, robustness["oa"] | {"name": "the originals"})
    elif robustness:
        sentence = _describe_result_on_variants(deciding, robustness)
        if _verdict_against(robustness["ara"], "untrained") == "worse":
            sentence += ", and the untrained model is better there than the trained one"
        sentences.append(sentence)
    if candidates:
        sentences.append(_describe_candidates(candidates))
    sentences += _describe_harms(others, "they do", baseline="untrained")
    return _verdict_with_test(comparisons, sentences)


def judge_keeping_all(rows: int, candidates: CandidatesSummary | None) -> VerdictFields:
    """Return the verdict when the budget covers every usable row, so that no control could differ from the choice."""
    sentence = (
        f"All {figures.count_rows(rows)} that screening left are kept, so there is no choice to test against random "
        "rows."
    )
    if candidates:
        sentence += f" {_describe_candidates(candidates)}."
    return _verdict_without_test(sentence)


def _describe_selected_rows(method: str, selected: int, tied: int) -> str:
    if tied == selected:
        return f"the {figures.count_rows(tied)} that only came first in a tie of {method}'s scores"
    if tied > _FEW_TIED * selected:
        by_position = f"{tied:,} of them only by coming first in a tie"
        return f"the {figures.count_rows(selected)} that {method} chose ({by_position})"
    return f"the {figures.count_rows(selected)} that {method} chose"


def _describe_selection_result(rows: str, comparison: ArmComparisonSummary) -> str:
    verdict = comparison["verdict"]
    if verdict == "better":
        sentence = f"Training on {rows} beat random selection by {_format_size(comparison)}"
    elif verdict == "worse":
        sentence = f"Training on {rows} lost to random selection by {_format_size(comparison)}"
    else:
        sentence = f"There is no detectable difference between {rows} and random selection"
        if comparison["metric"] == "ara":
            sentence += " on held-out variants"
    sentence += f" {_format_interval(comparison, with_value=not _is_detected(comparison))}"

    against_untrained = _verdict_against(comparison, "untrained")
    if against_untrained == "worse":
        sentence += ", and the untrained model is better than the trained one"
    elif verdict == "better" and against_untrained != "better":
        sentence += ", but with no detectable gain over the untrained model"
    return sentence


def _describe_result_on_variants(on_originals: ArmComparisonSummary, robustness: VariantComparisonSummary) -> str:
    on_variants = robustness["ara"]
    gain = f"{figures.change(_gain(on_variants)['value'])} points {_format_interval(on_variants)}"
    if on_variants["verdict"] == "worse":
        return f"On variants they lose to random selection: {gain}"
    if on_originals["verdict"] != "better":
        outcome = "they beat it" if on_variants["verdict"] == "better" else "no gain is detected"
        return f"On variants {outcome}: {gain}"
    if on_variants["verdict"] != "better":
        return f"The gain is not shown to survive rewording: on variants it is {gain}"
    qualifier = ", though it shrinks" if robustness["rla"]["verdict"] == "worse" else ""
    return f"The gain survives rewording{qualifier}: on variants it is {gain}"


def _describe_candidates(candidates: CandidatesSummary) -> str:
    return f"They were the best of {len(candidates['candidates'])} candidates on {candidates['items']:,} other items"


# The verdict on a cleaning


def judge_cleaning(flagged_by: str, cut: Cut, leaks: int, comparisons: Sequence[ArmComparisonSummary]) -> VerdictFields:
    """Return the verdict on the flagged rows. `leaks` is how many others were removed for holding a test item."""
    if cut.rows:
        verdict = _judge_drop(flagged_by, cut.rows, comparisons)
    else:
        verdict = _verdict_without_test(f"No row is flagged: {cut.reason}.")
    if leaks:
        more = " more" if cut.rows else ""
        verdict["sentence"] += f" Left out for holding a test item: {figures.count_rows(leaks)}{more}."
    return verdict


def _judge_drop(flagged_by: str, dropped: int, comparisons: Sequence[ArmComparisonSummary]) -> VerdictFields:
    rows = f"the {figures.count_rows(dropped)} that {flagged_by} flagged"
    if not comparisons:
        return _verdict_without_test(f"Nothing was trained to test {rows}.")

    deciding, *others = comparisons
    tested = _find_arm(deciding, "whole")["rows"] - _find_arm(deciding, "chosen")["rows"]
    if tested < dropped:
        rows = f"{tested:,} of {rows}"
    if deciding["verdict"] == "better":
        sentence = f"Dropping {rows} weakened the behaviour more than random drops did, by {_format_size(deciding)}"
    elif deciding["verdict"] == "worse":
        sentence = f"Dropping {rows} left the behaviour stronger than random drops did, by {_format_size(deciding)}"
    else:
        sentence = f"There is no detectable difference between dropping {rows} and random drops"
    sentence += f" on {deciding['name']} {_format_interval(deciding, with_value=not _is_detected(deciding))}"

    harms = list(_describe_harms(others, "the cleaned pool does", baseline="whole"))
    if others and not harms:
        harms = [f"No harm is detected on {' or '.join(str(other['name']) for other in others)}"]
    return _verdict_with_test(comparisons, [sentence, *harms])


# Cautions


def find_selection_cautions(comparison: ArmComparisonSummary) -> Iterator[str]:
    """Yield a notice for each reason to doubt the comparison that decides on a selection."""
    chosen_tokens = _find_arm(comparison, "chosen")["tokens"]
    random_tokens = mean(arm["tokens"] for arm in _random_arms(comparison))
    if not 1 / _UNEVEN_TOKENS <= chosen_tokens / random_tokens <= _UNEVEN_TOKENS:
        yield (
            f"The chosen rows have {chosen_tokens:,} tokens, and a random draw about {random_tokens:,.0f}. For arms of "
            "equal tokens, use --keep-tokens."
        )
    yield from _find_common_cautions(comparison)
    if not any(arm["value"] for arm in comparison["arms"]):
        yield "No arm got any item right, so this benchmark cannot tell them apart. Use an easier one."


def find_cleaning_cautions(comparison: ArmComparisonSummary, *, probes_chose_rows: bool) -> Iterator[str]:
    """Yield a notice for each reason to doubt the comparison that decides on a cleaning."""
    if probes_chose_rows:
        yield (
            "The behaviour is measured on the references, which also chose the rows, and that flatters the result. "
            "Give other examples of it with --probes."
        )
    # Training teaches the behaviour if dropping the rows weakens it, or if the untrained model shows less of it.
    is_taught = "better" in (comparison["verdict"], _gain(comparison, "untrained")["verdict"])
    if not any(arm["value"] for arm in comparison["arms"]):
        yield "No arm shows the behaviour on any probe, so they cannot tell the arms apart. Try --mode loss."
    elif not is_taught:
        yield (
            "The untrained model does not show detectably less of the behaviour than those trained after random drops. "
            "This training may not teach it: give --model as it was before, and the settings that you used."
        )
    yield from _find_common_cautions(comparison)


def _find_common_cautions(comparison: ArmComparisonSummary) -> Iterator[str]:
    chosen = _find_arm(comparison, "chosen")
    draws = _random_arms(comparison)
    all_tie = all(arm["value"] == chosen["value"] for arm in comparison["arms"])
    if all_tie and figures.is_share(comparison["metric"]) and chosen["value"]:
        yield (
            "Every arm has exactly the untrained model's result, so training may have changed no answer. Raise "
            "--epochs or --learning-rate, or train on more rows."
        )
    is_above_all = all(draw["high"] < chosen["low"] for draw in draws)
    is_below_all = all(draw["low"] > chosen["high"] for draw in draws)
    if (is_above_all or is_below_all) and not _is_detected(comparison):
        metric = comparison["metric"]
        values = [draw["value"] for draw in draws]
        span = figures.value(max(values) - min(values), metric)
        enough = max(DRAW_COUNTS[-1], 2 * len(draws))
        yield (
            f"The chosen arm stands apart from every random draw, but the draws span {span} {figures.unit(metric)}, "
            f"and {len(draws)} are too few to rule out chance. Run again with --draws {enough}; finished arms are kept."
        )
    if chosen["unparsed"] is not None:
        random_unparsed = mean(draw["unparsed"] or 0 for draw in draws)
        if abs(chosen["unparsed"] - random_unparsed) > _UNEVEN_UNPARSED * chosen["items"]:
            yield (
                f"{chosen['unparsed']:,} answers of the chosen arm could not be parsed, and about "
                f"{random_unparsed:,.0f} of a random draw's. Part of the difference may be one of format."
            )


# What all verdicts share


def _verdict_without_test(sentence: str) -> VerdictFields:
    return {
        "verdict": "not tested",
        "sentence": sentence,
        "metric": None,
        "random_mean": None,
        "arms": [],
        "other_benchmarks": [],
    }


def _verdict_with_test(comparisons: Sequence[ArmComparisonSummary], sentences: Sequence[str]) -> VerdictFields:
    """Return a verdict with its figures. The sentences have no full stops yet."""
    deciding, *others = comparisons
    return {
        "verdict": deciding["verdict"],
        "sentence": " ".join(f"{sentence}." for sentence in sentences),
        "metric": deciding["metric"],
        "random_mean": deciding["random_mean"],
        "arms": deciding["arms"],
        "other_benchmarks": others,
    }


def _describe_harms(comparisons: Sequence[ArmComparisonSummary], subject: str, baseline: ArmRole) -> Iterator[str]:
    """Yield a sentence for each benchmark on which the chosen arm does worse than random rows, or than a baseline."""
    for comparison in comparisons:
        better_arms = []
        if comparison["verdict"] == "worse":
            better_arms.append("random rows")
        if _verdict_against(comparison, baseline) == "worse":
            better_arms.append(_BASELINE_NAMES[baseline])
        if better_arms:
            yield f"On {comparison['name']}, {subject} worse than {' and '.join(better_arms)}"


def _format_size(comparison: ArmComparisonSummary) -> str:
    """Return how far the chosen arm is from the random ones, as in "4.2 points of accuracy"."""
    metric = comparison["metric"]
    size = figures.value(abs(_gain(comparison)["value"]), metric)
    return f"{size} {figures.unit(metric)} of {figures.NAMES[metric]}"


def _format_interval(comparison: ArmComparisonSummary, *, with_value: bool = False) -> str:
    """Return the interval of that difference, as in "(+0.4 points, 95% interval -1.0 to +1.8)"."""
    metric = comparison["metric"]
    gain = _gain(comparison)
    value = f"{figures.change(gain['value'], metric)} {figures.unit(metric)}, " if with_value else ""
    return f"({value}95% interval {figures.change(gain['low'], metric)} to {figures.change(gain['high'], metric)})"


def _is_detected(comparison: ArmComparisonSummary) -> bool:
    return comparison["verdict"] in ("better", "worse")


def _find_arm(comparison: ArmComparisonSummary, role: ArmRole) -> ArmSummary:
    return next(arm for arm in comparison["arms"] if arm["role"] == role)


def _random_arms(comparison: ArmComparisonSummary) -> list[ArmSummary]:
    return [arm for arm in comparison["arms"] if arm["role"] == "random"]


def _gain(comparison: ArmComparisonSummary, role: ArmRole = "chosen") -> DifferenceSummary:
    """Return an arm's difference from the mean of the random arms."""
    difference = _find_arm(comparison, role)["versus_random"]
    assert difference is not None
    return difference


def _verdict_against(comparison: ArmComparisonSummary, baseline: ArmRole) -> str:
    """Return whether the chosen arm is better or worse than another, which is not a random one."""
    difference = _find_arm(comparison, baseline)["chosen_versus_this"]
    assert difference is not None
    return difference["verdict"]
