"""What a report's tables come to, in sentences."""

import math
from typing import TYPE_CHECKING

from scipy import stats

from tf_idp.evaluation.measures import column_key
from tf_idp.evaluation.tables import column_title, means_of, number, quantity, shown, title
from tf_idp.privacy.budgets import display

if TYPE_CHECKING:
    from tf_idp.evaluation.report import GroupReport

_DEFINED_BY_OUTCOME = (
    "* The outcome decides who is in this group, so predicted and observed differ in it even for a "
    "right model. Judge the predictions by the overall figures."
)
_RARER_SCORES_WORSE = (
    "Where the outcome decides the group, the rarer outcome scores worse under a right model too."
)
_NOT_FINITE = "Some of the model's outputs are not finite."
_FALSE_ALARMS = 0.01
_LINKED_TO_OUTCOME = (
    "Within a group, even a right model is off if membership tells something about the outcome "
    "that the features do not."
)


def calibration(report: "GroupReport") -> list[str]:
    """Whether the predictions are right overall, and how to read those of the groups."""
    sentences = [_overall(report) if len(report.columns) == 1 else _furthest_off(report)]
    deciles = [each for each in report.overall_deciles if not math.isnan(each.low)]
    off = sum(not each.low <= each.predicted <= each.high for each in deciles)
    is_beyond_chance = stats.binom.sf(off - 1, len(deciles), 1 - report.confidence) < _FALSE_ALARMS
    if len(report.columns) == 1 and is_beyond_chance:
        sentences.append(
            f"The prediction is outside the observed interval in {off} of {len(deciles)} deciles."
        )
    score = report.overall[report.ranked_by].value
    if score > report.constant_score * (1 + 1e-4) > 0:
        sentences.append(
            f"Predicting the observed mean for everyone would score better: its "
            f"{title(report.ranked_by)} is {number(report.constant_score)}, against the model's "
            f"{number(score)}."
        )
    if report.defined_by_outcome:
        sentences.append(_DEFINED_BY_OUTCOME)
    elif _is_any_group_off_by_itself(report):
        sentences.append(_LINKED_TO_OUTCOME)
    return sentences


def ranking(report: "GroupReport") -> str:
    caveat = f" {_RARER_SCORES_WORSE}" if report.defined_by_outcome else ""
    return (
        f"Worst group by {title(report.ranked_by)}: {display(report.worst)}. Gap to the best: "
        f"{shown(report.gap)}.{caveat} Brackets hold {100 * report.confidence:g}% confidence "
        f"intervals{', by person' if report.people else ''}."
    )


def _overall(report: "GroupReport") -> str:
    predicted, observed, error = means_of(report, report.overall, 0)
    lead = f"Overall, the mean predicted {quantity(report)}"
    if not math.isfinite(predicted.value):
        return _NOT_FINITE
    if math.isnan(error.low):
        return f"{lead} cannot be judged from so few people."
    if error.low <= 0 <= error.high:
        return f"{lead} agrees with the observed one, within the interval."
    side = "LOW" if error.value < 0 else "HIGH"
    if min(predicted.value, observed.value) <= 0:
        return f"{lead} is TOO {side}, by {number(abs(error.value))}."
    return f"{lead} is TOO {side}: {predicted.value / observed.value:.3g} times the observed one."


def _furthest_off(report: "GroupReport") -> str:
    means = {column: means_of(report, report.overall, column) for column in report.columns}
    if not all(math.isfinite(predicted.value) for predicted, _, _ in means.values()):
        return _NOT_FINITE
    column = max(means, key=lambda each: abs(means[each][2].value))
    has_more = column_key("predicted", len(report.columns), len(report.columns)) in report.overall
    return (
        f"Overall, {column_title(report, column)} is furthest off: predicted less observed is "
        f"{shown(means[column][2])}."
        + (f" The table has the {len(report.columns)} that are furthest off." if has_more else "")
    )


def _is_any_group_off_by_itself(report: "GroupReport") -> bool:
    """Whether a group's error is neither nothing nor the overall one."""
    for column in report.columns:
        overall = means_of(report, report.overall, column)[2].value
        for found in report.metrics.values():
            error = means_of(report, found, column)[2]
            if all(each < error.low or each > error.high for each in (0, overall)):
                return True
    return False
