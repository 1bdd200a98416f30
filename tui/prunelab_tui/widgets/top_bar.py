"""The tabs, and the GPUs' load."""

import asyncio

from rich.text import Text
from textual.reactive import reactive
from textual.widget import Widget

from prunelab.report.terminal import bar, plain
from prunelab.runs.gpus import GpuLoad, gpu_loads

TABS = {"start": "h", "bench": "b", "live": "4", "results": "v", "items": "i", "runs": "l"}
GPU_SECONDS = 2


class TopBar(Widget):
    tab = reactive("start")
    is_narrow = reactive(False)
    device = reactive("")
    loads: reactive[dict[str, GpuLoad]] = reactive(dict)

    def on_mount(self) -> None:
        self.run_worker(self._poll_gpus())

    async def _poll_gpus(self) -> None:
        while loads := await asyncio.to_thread(gpu_loads):
            self.loads = loads
            await asyncio.sleep(GPU_SECONDS)

    def render(self) -> Text:
        line = Text(" prunelab ", "bold", no_wrap=True, overflow="ellipsis")
        current = "bench" if self.tab == "live" and not self.is_narrow else self.tab
        for tab, key in TABS.items():
            if tab != "live" or self.is_narrow:
                label = Text(f" {key} {tab.capitalize()} ", "bold reverse" if tab == current else "not bold")
                line += label.on(click=f"app.tab('{tab}')")
        machine = self._machine()
        return line + Text(" " * max(1, self.size.width - line.cell_len - machine.cell_len - 1)) + machine

    def _machine(self) -> Text:
        if not self.loads:
            return plain(self.device or "no NVIDIA GPU", "dim not bold")
        name = self.device.partition(" ")[0]
        if name not in self.loads:
            name = next(iter(self.loads))
        load = self.loads[name]
        busy = f"{load.utilisation:.0%}"
        if not self.is_narrow:
            busy = f"util {bar(load.utilisation, 6)} {busy}  mem"
        memory = f"{load.used_bytes / 2**30:.0f}/{load.total_bytes / 2**30:.0f}G"
        return plain(f"{name} {busy} {memory}", "not bold")
