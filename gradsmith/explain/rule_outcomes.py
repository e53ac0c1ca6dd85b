"""What became of a user's rule in one compilation."""

from __future__ import annotations

from gradsmith.backends.common.routine import backend_named
from gradsmith.compiler.program import Program
from gradsmith.rewrite.lower import lower
from gradsmith.rewrite.rule import Identity
from gradsmith.rewrite.session import Session


def outcome_of(rule: Identity, program: Program) -> str:
    session = program.session
    if rule not in session.matched and not (rule._built_in and session.rules_fired[rule.name]):
        return "never matched; its left side must stand as written, with the same constants"
    if not session.matched.get(rule, True):
        return "its left side was met, but its condition did not hold"
    if rule.kind == "stability":
        return "applied"
    others = tuple(other for other in session.rules if other is not rule)
    with Session(session.optimize, others, session.without, session.is_native):
        without = lower(program.lowering.given, backend_named(program.backend).cost)
    saving = without.cost - program.lowering.cost
    if saving > 0:
        return f"applied, and saves {saving:,.0f} ns"
    return (
        "matched but lost on cost; the code is as cheap without it (stability=True would force it)"
    )
