"""The help page, made from the bindings themselves so that it cannot fall behind them."""

from collections.abc import Iterable

from rich.console import Group
from textual.binding import Binding
from textual.dom import DOMNode

from prunelab.report.outline import Table, prose_table
from prunelab.report.terminal import rich_table
from prunelab.report.terms import TERMS
from prunelab_tui.dialogs import Page
from prunelab_tui.lists import List, Searchable, Sortable
from prunelab_tui.screens.items import ItemsTab
from prunelab_tui.screens.runs import RunsTab
from prunelab_tui.widgets.budget import BudgetSlider
from prunelab_tui.widgets.feature_panel import FeatureList
from prunelab_tui.widgets.fields import Fields
from prunelab_tui.widgets.foot import SPELLINGS
from prunelab_tui.widgets.live import LivePanel
from prunelab_tui.widgets.slider import SparsitySlider

PLACES: dict[str, type[DOMNode]] = {
    "Any list": List,
    "Options, Items and Runs": Searchable,
    "Items and Runs": Sortable,
    "A field": Fields,
    "Features": FeatureList,
    "Sparsity slider": SparsitySlider,
    "Budget slider": BudgetSlider,
    "The models that a shrink tried (4)": LivePanel,
    "Items": ItemsTab,
    "Runs": RunsTab,
}


def key_tables(app: type[DOMNode]) -> list[Table]:
    def rows(bindings: Iterable[object]) -> list[list[str]]:
        own = [each for each in bindings if isinstance(each, Binding)]
        return [
            [" ".join(SPELLINGS.get(key, key) for key in each.key.split(",")), each.tooltip or each.description]
            for each in own
        ]

    return [Table(name, ["key", ""], rows(node.BINDINGS)) for name, node in ({"Anywhere": app} | PLACES).items()]


def help_page(app: type[DOMNode]) -> Page:
    return Page(
        "Keys and terms", Group(*map(rich_table, [*key_tables(app), prose_table("Terms", list(TERMS.values()))]))
    )
