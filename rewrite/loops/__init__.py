"""Graph passes that make branches and loops cheap. `parts` takes one apart; start there."""
