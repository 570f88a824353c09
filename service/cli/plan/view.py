"""What `plan` prints, with no I/O."""

from rich.text import Text

from service.api.meta import Json
from service.cli.common.text import Part, line, section, table
from service.operations.preflight.forecast import Action
from service.operations.preflight.plan import Plan
from service.operations.wording import counted

_STYLES = {"ok": "green", "warning": "yellow", "failed": "bold red"}
_SHOWN_RESOURCES = 12


def lines(plan: Plan) -> list[Text]:
    checks: list[list[Part]] = [[(result, _STYLES[result]), text] for result, text in plan.checks]
    steps = [
        [str(number), step["phase"], step["description"], _cost(plan, step)]
        for number, step in enumerate(plan.steps(), 1)
    ]
    most = sorted((plan.objects or {}).items(), key=lambda item: (-item[1], item[0]))
    objects = [[name, f"{count:,}"] for name, count in most[:_SHOWN_RESOURCES]]
    if rest := most[_SHOWN_RESOURCES:]:
        objects.append([f"({counted(len(rest), 'other resource')})", f"{sum(n for _, n in rest):,}"])
    return [
        line((f"EncryptionPolicy {plan.policy}", "bold")),
        *table(checks, indent=2),
        *section("The change to make", [line("  ", each) for each in plan.change.splitlines()]),
        *section("Steps", table(steps, indent=2)),
        *section("Objects", table(objects, indent=2)),
        line(),
        _conclusion(plan),
    ]


def _conclusion(plan: Plan) -> Text:
    if plan.failed or not plan.forecast:
        return line(("This policy would not get through as things are.", "bold red"), " Nothing was written.")
    if not plan.steps():
        return line(("There is nothing to do.", "bold"), " Nothing was written.")
    totals = (
        counted(plan.forecast.count(Action.DELIVER), "config change"),
        counted(plan.restarts, "pod restart"),
        counted(plan.forecast.count(Action.SWEEP), "sweep"),
    )
    return line((f"{', '.join(totals)}.", "bold"), " Nothing was written.")


def _cost(plan: Plan, step: Json) -> str:
    if step["action"] != Action.DELIVER:
        return ""
    return f"restarts {counted(step['restarts'], 'pod')}" if plan.restarts_pods else "no restart"
