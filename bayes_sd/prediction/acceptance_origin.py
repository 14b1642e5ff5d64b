"""Where an acceptance comes from when the case does not state it."""

from bayes_sd.catalogue import DrafterEntry
from bayes_sd.catalogue.drafters import MIXED, WORKLOAD_KINDS
from bayes_sd.model.published import Published, family_curve, published_curve
from bayes_sd.model.setups import Drafter, Setup, plain_setup
from bayes_sd.posterior import Posterior

_RELATIVES_NAMED = 3
_TO_NARROW = f" To narrow it, give --workload {', '.join(WORKLOAD_KINDS[:-1])} or {WORKLOAD_KINDS[-1]}."


def published_for(posterior: Posterior, setup: Setup) -> Published | None:
    """None if runs have spoken of this drafter: they overrule what was published."""
    if not setup.drafter or _was_measured(posterior, setup):
        return None
    if (entry := setup.drafter.entry) and entry.acceptance:
        return published_curve(entry, setup.workload, posterior.rules)
    return family_curve(_relatives(posterior, setup), setup.workload, posterior.rules)


def has_own_figures(posterior: Posterior, drafter: Drafter) -> bool:
    """Whether a publication or any runs, on any server, speak of this very drafter with its target."""
    model, setup = drafter.deployment.model, plain_setup(drafter.deployment, 1, 1, drafter)
    return (
        bool(drafter.entry and drafter.entry.acceptance)
        or posterior.has_learned(posterior.hierarchy.acceptance_members(setup)[2])
        or any(
            label.startswith(f"{model} ") and label.endswith(f", {drafter.title}")
            for label in posterior.measured_range["ranges"]
        )
    )


def acceptance_origin(posterior: Posterior, setup: Setup) -> list[str]:
    """A sentence about the drafter, unless the user's own case or runs give its acceptance."""
    if not (setup.drafter and setup.k) or setup.stated_survival() is not None:
        return []
    entry, published = setup.drafter.entry, published_for(posterior, setup)
    subject = f"The acceptance of {entry.title if entry else setup.drafter.title}"
    if published is None:
        if entry is None or (len(posterior.runs) and _was_measured(posterior, setup)):
            return []
        if posterior.has_learned(posterior.hierarchy.acceptance_members(setup)[2]):
            return [f"{subject} comes from earlier runs, such as the public ones behind the reference."]
        prompts = " for random prompts" if entry.acceptance else ""
        return [f"{subject} is that of drafters in general: the catalogue has no figure{prompts}."]
    start, kind = f"{published.alpha:.2f} a token", published.kind or "a workload of unknown kind"
    if not (entry and entry.acceptance):
        names = [each.name for each in _relatives(posterior, setup)]
        if len(names) > _RELATIVES_NAMED:
            names[_RELATIVES_NAMED - 1 :] = [f"{len(names) - _RELATIVES_NAMED + 1} more"]
        return [
            f"{subject} was not published, so it starts from about {start}, for {kind}, with a wider band. "
            f"That is the mean for {setup.drafter.method} in this family of models: {', '.join(names)}."
            + _TO_NARROW
            * (not published.kind)
        ]
    kinds = ", ".join(f"{name} {alpha:.2f}" for name, alpha in entry.acceptance.items())
    return [
        f"{subject} starts from {start} at k = {entry.acceptance_k}, for {kind}. "
        f"Published: {kinds} ({entry.acceptance_source or 'your catalogue'})."
        + _TO_NARROW
        * (not published.kind and entry.acceptance.keys() != {MIXED})
    ]


def _relatives(posterior: Posterior, setup: Setup) -> list[DrafterEntry]:
    """Those whose figures stand in for its own. Runs of it, or the user's of its method, say more."""
    assert setup.drafter is not None
    drafter, model, catalogue = setup.drafter, setup.deployment.model, posterior.catalogue
    if drafter.entry and not any(catalogue.is_same_llm(model, target) for target in drafter.entry.targets):
        return []
    if posterior.has_learned(posterior.hierarchy.acceptance_members(setup)[2]) or (
        len(posterior.runs)
        and any(f", {drafter.method} " in f"{group} " for group in posterior.measured_range["accepted_to"])
    ):
        return []
    return catalogue.published_in_family(model, drafter.method)


def _was_measured(posterior: Posterior, setup: Setup) -> bool:
    """By the fit's own runs on any workload, or by those behind its prior on this one."""
    if len(posterior.runs) and setup.drafter_group in posterior.measured_range["accepted_to"]:
        return True
    return bool(setup.workload) and posterior.has_learned(posterior.hierarchy.acceptance_members(setup)[3])
