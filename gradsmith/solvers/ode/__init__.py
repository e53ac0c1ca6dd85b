"""Ordinary differential equations. docs/odes.md says what users get.

solve_ivp, odeint   the overloads: a value from one solve, with the derivatives of `ode_flow`
tracing             the user's functions as bodies
ops, rules          the flow, its adjoint and the times of events, whose VJPs are made of the same
variational         the tangent and adjoint equations of a right-hand side
switches, switch_search   a right-hand side with branches, as smooth pieces between events
runs, integrating, lsoda   the kernels, which call SciPy; generated code holds a copy of them
stepping, steppers, loops  traceable steppers, which take the kernels' place on the native back end
"""
