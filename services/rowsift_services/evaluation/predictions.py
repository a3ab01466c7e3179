"""Grades answers that were saved elsewhere."""

from functools import cached_property
from typing import Any

from rowsift.errors import InputError
from rowsift_services.data import layouts
from rowsift_services.data.fields import Fields
from rowsift_services.data.rows import Prediction, Unusable
from rowsift_services.data.tables import Entry
from rowsift_services.evaluation.items import Item
from rowsift_services.evaluation.marking import Marking


class GradePredictions(Marking):
    def answer(self, entries: list[Entry]) -> list[Item]:
        return [self._item(entry) for entry in entries]

    def about(self) -> dict[str, Any]:
        count = min(len(self.benchmark), self.spec.limit or len(self.benchmark))
        if missing := sum(position not in self._saved for position in range(count)):
            self.job.add_notice(f"{missing:,} of {count:,} items have no prediction, and so no answer.")
        return {"cut": None}

    def _item(self, entry: Entry) -> Item:
        if entry.row is None:
            return {"skipped": entry.skipped}
        try:
            mode, *_ = self.prompter.pose(entry.row, entry.group)
        except Unusable as error:
            return {"skipped": str(error)}
        _, saved = self._saved.get(entry.position, ("", None))
        return {"mode": mode, "shots": 0, "output": saved.text if saved else "", "cut_off": saved and saved.unfinished}

    @cached_property
    def _saved(self) -> dict[int, tuple[str, Prediction]]:
        """By their items' positions. One that repeats its item's text may have put a prompt around it."""
        found = self._joined()
        items = zip(self.benchmark.records(), self.benchmark.values("place"), strict=True)
        for position, (record, there) in enumerate(items):
            place, saved = found.get(position, ("", None))
            item = layouts.folded(record) if saved and saved.asked else {}
            for name, asked in saved.asked.items() if saved else ():
                if isinstance(own := item.get(name), str) and " ".join(own.split()) not in " ".join(asked.split()):
                    raise InputError(f"{place} answers another {name} than {there}. Give both files an `id` column.")
        return found

    def _joined(self) -> dict[int, tuple[str, Prediction]]:
        saved = []
        for entry in self.dataset(self.spec.predictions or "").entries():
            if not isinstance(entry.row, Prediction):
                cause = entry.skipped or "it was not read as predictions"
                raise InputError(f"{entry.place} has no prediction: {cause}. Give the text in a column `prediction`.")
            saved.append((entry.place, entry.row))
        column = next((name for name in ("id", "row") if any(getattr(one, name) for _, one in saved)), None)
        if column is None:
            if len(saved) not in (len(self.benchmark), self.spec.limit):
                raise InputError(
                    f"There are {len(saved):,} predictions for {len(self.benchmark):,} items. Give one for each, in "
                    "order, or add a column `id` or `row`."
                )
            return dict(enumerate(saved))
        positions = self._ids() if column == "id" else {str(n): n for n in range(len(self.benchmark))}
        found: dict[int, tuple[str, Prediction]] = {}
        for place, one in saved:
            key = getattr(one, column).removesuffix(".0")
            if key not in positions or positions[key] in found:
                cause = f"and so has {found[positions[key]][0]}" if key in positions else "which no test item has"
                raise InputError(f"{place} has the {column} {key[:60]!r}, {cause}. Correct or remove it.")
            found[positions[key]] = (place, one)
        if column == "row" and 0 not in found:
            self.job.add_notice("No prediction has the row 0. If they count from 1, each is for the wrong item.")
        return found

    def _ids(self) -> dict[str, int]:
        try:
            records = (Fields(layouts.folded(record)) for record in self.benchmark.records())
            ids = {fields.text("id").strip().removesuffix(".0"): n for n, fields in enumerate(records)}
        except Unusable:
            ids = {}
        if len(ids) < len(self.benchmark):
            raise InputError(
                "The predictions have ids, and the test items do not each have their own. Give the items an `id`, or "
                "the predictions a `row` that counts from 0."
            )
        return ids
