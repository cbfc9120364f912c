"""Estimating what a boosting fit takes, and choosing a way of training that stays inside the budget."""
