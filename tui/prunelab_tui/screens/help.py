"""The help page, made from the bindings themselves so that it cannot fall behind them."""

from collections.abc import Iterable

from textual.binding import Binding
from textual.dom import DOMNode

from prunelab.report.table import Table
from prunelab.report.terminal import rich_page
from prunelab_tui.dialogs import Page
from prunelab_tui.screens.items import ItemsTab
from prunelab_tui.screens.runs import RunsTab
from prunelab_tui.widgets.budget import BudgetSlider
from prunelab_tui.widgets.feature_panel import FeatureList
from prunelab_tui.widgets.fields import Fields
from prunelab_tui.widgets.live import LivePanel
from prunelab_tui.widgets.slider import SparsitySlider

SPELLINGS = {"question_mark": "?", "full_stop": "."}
PLACES: dict[str, type[DOMNode]] = {
    "A field": Fields,
    "Features": FeatureList,
    "Sparsity slider": SparsitySlider,
    "Budget slider": BudgetSlider,
    "A shrink's frontier (4)": LivePanel,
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
    return Page("Keys", rich_page(key_tables(app)))
