"""Three small campaigns in Ax, and a cross-validation, as a user of Ax writes them."""

import torch
from ax import ChoiceParameterConfig, Client, RangeParameterConfig
from ax.adapter.cross_validation import cross_validate


def campaign(parameters, objective, evaluate, trials, **options):
    torch.manual_seed(0)
    client = Client(random_seed=0)
    client.configure_experiment(parameters)
    client.configure_optimization(objective=objective, **options)
    client.configure_generation_strategy(initialization_budget=8, initialization_random_seed=0)
    outcomes = []
    for _ in range(trials):
        for index, point in client.get_next_trials(max_trials=1).items():
            outcomes.append(evaluate(**point))
            client.complete_trial(index, outcomes[-1])
    return client, outcomes


def bowl(x, y):
    return (x - 0.2) ** 2 + (y - 0.8) ** 2


square = [RangeParameterConfig(name, (0.0, 1.0), "float") for name in "xy"]


def single():
    client, outcomes = campaign(square, "-loss", lambda x, y: {"loss": bowl(x, y)}, 14)
    folds = cross_validate(client._generation_strategy.adapter, use_posterior_predictive=False)
    errors = [abs(fold.observed.data.means[0] - fold.predicted.means[0]) for fold in folds]
    return {"best": min(each["loss"] for each in outcomes), "error": sum(errors) / len(errors), "folds": len(folds)}


def multi():
    client, _ = campaign(
        square,
        "-near, -far",
        lambda x, y: {"near": bowl(x, y), "far": bowl(y, x)},
        11,
        outcome_constraints=["near <= 1", "far <= 1"],
    )
    front = client.get_pareto_frontier(use_model_predictions=False)
    return {"front": len(front), "best": min(values["near"][0] + values["far"][0] for _, values, *_ in front)}


def mixed():
    costs = {"steel": 0.5, "brass": 0.0, "glass": 1.0}
    parameters = [
        *square,
        RangeParameterConfig("layers", (1, 12), "int"),
        ChoiceParameterConfig("material", list(costs), "str", is_ordered=False),
    ]

    def evaluate(x, y, layers, material):
        return {"loss": bowl(x, y) + costs[material] + (layers - 4) ** 2 / 100}

    _, outcomes = campaign(parameters, "-loss", evaluate, 13)
    return {"first": min(each["loss"] for each in outcomes[:8]), "best": min(each["loss"] for each in outcomes)}
