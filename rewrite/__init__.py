"""From a traced graph to the one that a back end runs. Private.

`rule` says what a rule is, and `rules/` holds them all. `autodiff/` applies the VJP rules, and
`lower` everything else, both through `egraph/`. `passes/pass_list` names what runs outside it.
"""
