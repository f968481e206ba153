"""Give new data the columns and category codes of the training data."""

from dataclasses import dataclass, fields

import numpy as np

from .columns import recode, stack
from .panel import Panel


@dataclass(frozen=True)
class Layout:
    """The columns of a training Panel."""

    feature_names: tuple[str, ...]
    static_names: tuple[str, ...]
    named: bool
    categories: dict[str, tuple[str, ...]]
    treatment_names: tuple[str, ...]
    outcome_name: str

    @staticmethod
    def of(panel: Panel) -> "Layout":
        """Describe `panel`."""
        return Layout(*(getattr(panel, field.name) for field in fields(Layout)))

    def check_columns(self, panel: Panel) -> None:
        """Raise unless `panel` has the training columns."""
        if not (self.named and panel.named):
            for kind, wanted, found in (
                ("features", self.feature_names, panel.feature_names),
                ("static columns", self.static_names, panel.static_names),
            ):
                if len(found) != len(wanted):
                    raise ValueError(
                        f"X has {len(found)} {kind}, but sktemporal_causal is expecting "
                        f"{len(wanted)} {kind} as input, as at fit."
                    )
            return
        wanted, found = (p.feature_names + p.static_names for p in (self, panel))
        ignored = (self.outcome_name, *self.treatment_names)
        missing = [name for name in wanted if name not in found]
        extra = [name for name in found if name not in wanted + ignored]
        if missing or extra:
            raise ValueError(
                "X has other columns than at fit. "
                + (f"Missing: {missing}. " if missing else "")
                + (f"Not seen at fit: {extra}." if extra else "")
            )
        for name in set(self.feature_names) & set(panel.static_names):
            raise ValueError(f"Column {name!r} varied over time at fit, but is static in X.")

    def align(self, panel: Panel) -> Panel:
        """Return `panel` with these columns in this order. Unseen labels get new, higher codes."""
        self.check_columns(panel)
        if not (self.named and panel.named):
            panel = self._named_by_position(panel)
        if (panel.feature_names, panel.static_names, panel.categories) == (
            self.feature_names,
            self.static_names,
            self.categories,
        ):
            return panel
        categories = dict(self.categories)
        values = [self._column(panel, name, categories) for name in self.feature_names]
        static = [self._column(panel, name, categories) for name in self.static_names]
        return panel.replace(
            values=stack(values, len(panel.values)).astype(panel.values.dtype, copy=False),
            static=stack(static, len(panel)),
            feature_names=self.feature_names,
            static_names=self.static_names,
            categories=categories,
        )

    def _named_by_position(self, panel: Panel) -> Panel:
        old, new = (p.feature_names + p.static_names for p in (panel, self))
        return panel.replace(
            feature_names=self.feature_names,
            static_names=self.static_names,
            categories={new[old.index(name)]: found for name, found in panel.categories.items()},
        )

    def _column(
        self, panel: Panel, name: str, categories: dict[str, tuple[str, ...]]
    ) -> np.ndarray:
        """Return one column, and add the labels that are new in it to `categories`."""
        if name in panel.static_names:
            column = panel.static[:, panel.static_names.index(name)]
        else:
            column = panel.values[:, panel.feature_names.index(name)]
            column = column[panel.first_rows] if name in self.static_names else column
        if np.isnan(column).all():
            return column
        if (name in categories) != (name in panel.categories):
            then, now = ("text", "numbers") if name in categories else ("numbers", "text")
            raise ValueError(f"Column {name!r} held {then} at fit, but holds {now} in X.")
        if name not in categories:
            return column
        known = {level.casefold(): code for code, level in enumerate(categories[name])}
        new = tuple(level for level in panel.categories[name] if level.casefold() not in known)
        known |= {level.casefold(): code for code, level in enumerate(new, len(known))}
        categories[name] += new
        return recode(column, [known[level.casefold()] for level in panel.categories[name]])
