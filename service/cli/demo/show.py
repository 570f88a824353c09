"""Tells the demo as it happens: a live picture on a terminal, a line for each event in a pipe."""

from collections.abc import Callable
from pathlib import Path

import anyio
from rich.console import RenderableType

from service.api.policy import PolicyStatus
from service.cli.common.terminal import Terminal
from service.cli.common.text import duration, line
from service.cli.demo import view as demo_view
from service.cli.status.view import MEANINGS
from service.sandbox.demo import FINAL_KEY, STEPS, Demo, Step
from service.sandbox.errors import SandboxError
from service.sandbox.waiting import task_group


class Show:
    def __init__(self, terminal: Terminal) -> None:
        self._terminal = terminal
        self._demo = Demo(self._on_step, self._on_status)
        self._started = anyio.current_time()
        self._phase: str | None = "Idle"
        self._reasons: set[str] = set()  # already told in this phase

    async def run(self, directory: Path, timeout: float) -> None:
        terminal = self._terminal
        terminal.show([demo_view.TITLE, line()])
        with terminal.live() as draw, anyio.move_on_after(timeout) as clock:
            async with task_group() as tasks:
                if terminal.interactive:
                    tasks.start_soon(self._animate, draw)
                tally = await self._demo.run(directory)
        if clock.cancelled_caught:
            raise SandboxError(f"The demo did not finish in {duration(timeout)}. {self._whereabouts()}")
        terminal.show([*demo_view.summary(tally), line()])
        if problems := tally.problems():
            raise SandboxError(f"The demo failed: {'; '.join(problems)}")
        terminal.say(
            (f"Passed in {duration(anyio.current_time() - self._started)}", "bold green"),
            f": every Secret is under {FINAL_KEY}, and no read failed.",
        )
        terminal.say(("To try it yourself with kubectl, run `planekeeper sandbox`.", "dim"))

    async def _animate(self, draw: Callable[[RenderableType], None]) -> None:
        while True:
            draw(demo_view.picture(self._demo, anyio.current_time()))
            await anyio.sleep(0.2)

    def _on_step(self, step: Step) -> None:
        if self._terminal.interactive:
            if step.ended:
                self._terminal.show([demo_view.step_line(step, step.ended)])
        elif not step.ended:
            self._log(f"[{step.number}/{STEPS}] {step.title}")
        elif self._demo.stored and step.number < STEPS:
            self._log(f"  {demo_view.stored_line(self._demo.stored)}")

    def _on_status(self, status: PolicyStatus) -> None:
        if self._terminal.interactive:
            return
        if status.phase != self._phase:
            self._phase, self._reasons = status.phase, set()
            if status.phase and status.phase != "Idle":
                self._log(f"  {status.phase}: {MEANINGS[status.phase]}")
        for blocker in status.blockers[:1]:
            if blocker.reason not in self._reasons:
                self._reasons.add(blocker.reason)
                self._log(f"    waiting: {blocker.message}")

    def _log(self, text: str) -> None:
        self._terminal.say(f"{anyio.current_time() - self._started:4.0f}s  {text}")

    def _whereabouts(self) -> str:
        step, status = self._demo.step, self._demo.status
        waiting = f" It was waiting for: {status.blockers[0].message}" if status and status.blockers else ""
        return f"It had got to: {step.title}.{waiting}" if step else ""
