"""The companions' policies, as a learner that observes their actions has modeled them."""

from collections.abc import Sequence

from jaxmarl_gp.app.plots.figure import Figure
from jaxmarl_gp.app.plots.state_maps import build_state_grid, plot_state_maps
from jaxmarl_gp.training.run import Run


def companion_policy(
    run: Run,
    seed: int,
    companion: int | None = None,
    dims: Sequence[int] | None = None,
    names: Sequence[str] = (),
) -> Figure:
    """A companion's mean action or, if discrete, the probability of each of its actions.

    A title names the trials in which that companion was found to have changed.

    Args:
        run: Trained with `observe_actions=True`.
        seed: The seed's number.
        companion: Its index among the companions, from 0; by default all of them.
        dims: As for `value_and_policy`.
        names: Labels of the state's dimensions.
    """
    spec, count = run.spec, len(run.spec.companion_seats)
    if not count:
        raise ValueError("the task reports no companions' actions: spec.companion_seats is empty")
    if companion is not None and companion not in range(count):
        raise ValueError(f"companion must be from 0 to {count - 1}, got {companion}")
    grid = build_state_grid(run, seed, dims, names)
    columns = iter(run.model(seed).predict_companions(grid.obs)[0].T)
    bounds = iter(zip(spec.companion_low, spec.companion_high, strict=True))
    results, maps = run.results[run.results.seed == seed], {}
    for index, size in enumerate(spec.companion_seats):
        trials = results.trial[results.changed_companion == index]
        note = f"\nchanged in trial {', '.join(map(str, trials))}" if len(trials) else ""
        for dim in range(size):
            name, (low, high) = f"action {dim}" if size > 1 else "action", next(bounds)
            titles = [name]
            if spec.discrete:
                titles = [f"P({name} = {value})" for value in range(int(low), int(high) + 1)]
            for title in titles:
                values = next(columns).clip(*((0, 1) if spec.discrete else (low, high)))
                if companion in (None, index):
                    maps[f"companion {index}: {title}{note}"] = values
    return plot_state_maps(grid, maps)
