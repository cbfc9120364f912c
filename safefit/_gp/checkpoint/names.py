"""The names under which a GP's checkpoint stores things. They are part of the file format: never change one."""

# The calls.
FIT, TRAIN_STEPS = "fit_gpytorch_mll", "train_steps"

# Entries of a fit, for the MLL or for one member of a list.
OUTCOME, STEPS, STAGES, JITTER = "outcome of {}", "steps of {}", "stages of {}", "jitter of {}"

# The entry of train_steps. Those of any further optimisers have their number after it.
OPTIMIZER = "optimizer"

# The kinds of safefit's own optimiser and stopping rule, in a "steps of" entry. A user's go by their class names.
SCALED_ADAM, PLATEAU = "ScaledOptimizer", "Plateau"
