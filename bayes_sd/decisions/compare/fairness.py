"""Where a comparison rests on inference, or on sides that differ in more than was asked."""

import itertools

from bayes_sd.decisions.compare.sides import ABOUT_DRAFTING, Side, as_words, differing_columns, own_columns
from bayes_sd.errors import Detail
from bayes_sd.model.measured_range import PARTS, SPEED_SETTINGS

_WORDS = {"gpus": "number of GPUs", "method": "speculation method"}


def never_measured(sides: list[Side]) -> list[str]:
    if all(side.posterior.runs.empty for side in sides):
        return [
            Detail(
                "No side was measured by you: the figures come from other people's public benchmarks and "
                "from the GPUs' data sheets."
            )
        ]
    messages = []
    for side in sides:
        if side.lacks_only_its_speculation:
            kind = "with this drafter" if side.setup.drafter else "without speculation"
            messages.append(f"{side.name}: its deployment was measured, but not {kind}, so that is inferred.")
        elif not side.measured:
            by = "by you" if side.posterior.runs.empty else "in this fit"
            label = side.setup.deployment.label
            messages.append(f"{side.name} was never measured {by} ({label}), so its figures are inferred.")
    return messages


def confounding(sides: list[Side], varied: list[str]) -> list[str]:
    """Where a difference may be due to something other than what the user compares."""
    described = [side.described for side in sides]
    server = (*PARTS, *SPEED_SETTINGS, *own_columns(side.posterior for side in sides))
    differing = differing_columns(described, (*server, "method", "k"))
    if not ABOUT_DRAFTING.isdisjoint(varied):
        differing = [name for name in differing if name in server]
    elif "method" in differing:
        differing = [name for name in differing if name != "k"]
    subject = varied or sorted(differing, key=lambda name: name != "hardware")[:1]
    compared = " and ".join(_WORDS.get(name, name) for name in subject).capitalize()
    messages = []
    for name in differing:
        if name not in subject:
            values = "; ".join(
                f"{side.name}: {as_words(case.get(name, '')) or 'not stated'}"
                for side, case in zip(sides, described, strict=True)
            )
            messages.append(
                f"{compared} is confounded with {_WORDS.get(name, name)} ({values}). The figures compare "
                "the whole deployments, and cannot say which of the two makes the difference."
            )
    # The sides may agree in a part that the runs behind them never did.
    for part, other in itertools.permutations(("hardware", "engine", "precision"), 2):
        if part in subject and other not in differing:
            seen = [(side, found) for side in sides if (found := _measured_with(side, part, other))]
            for (first, ours), (second, theirs) in itertools.combinations(seen, 2):
                if ours.isdisjoint(theirs):
                    messages.append(
                        f"{part.capitalize()} is confounded with {other} in the runs: {first.name} was "
                        f"measured only with {', '.join(sorted(ours))}, and {second.name} only with "
                        f"{', '.join(sorted(theirs))}. Only the prior tells their effects apart."
                    )
                    break
    return messages


def _measured_with(side: Side, part: str, other: str) -> set[str]:
    own = getattr(side.setup.deployment, part)
    deployments = side.posterior.measured_range["deployments"].values()
    return {parts[other] or "none stated" for parts in deployments if parts[part] == own}
