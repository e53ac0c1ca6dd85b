"""Random programs of the kinds that the graph passes look for, and of kinds that only look so.

Each takes `x` of shape (48,) and `M` of shape (48, 3), and returns a vector.
"""

N = 48


class Draw:
    def __init__(self, rng):
        self.rng = rng

    def pick(self, *options):
        option = options[self.rng.integers(len(options))]
        return option() if callable(option) else option

    def some(self, most, *options):
        return [self.pick(*options) for _ in range(self.rng.integers(most) + 1)]

    def expression(self, atoms, depth=2):
        """A bounded function of the atoms. Some have values or slopes that must be discarded."""
        if not depth:
            return self.pick(*atoms)
        a, b = (self.expression(atoms, depth - 1) for _ in range(2))
        return self.pick(
            f"np.sin({a} * {b})",
            f"np.tanh({a} - {b})",
            f"(0.5 * {a} + 0.3 * {b})",
            f"({a} / (2 + {b} ** 2))",
            f"np.maximum({a}, 0.5 * {b})",
            f"np.where({a} > 0.1, np.sqrt({a}), {b})",
            f"np.cos({a} + np.floor(np.sqrt(abs({b}))))",
        )


def _function(lines, *results):
    parts = ", ".join(f"np.ravel({result})" for result in results)
    body = [*lines, f"return np.concatenate([{parts}])"]
    return "\n".join(["def program(x, M):", *_indented(body), ""])


def _indented(lines):
    return [f"    {line}" for line in lines]


def independent_iterations(draw):
    """Now and then an iteration does read what another one wrote."""
    scalars = [
        "x[i]",
        "x[i + 1]",
        "x[i - 1]",
        "M[i, 0]",
        "x[3]",
        "y[i]",
        "(0.1 * i)",
        "(M[i] @ M[0])",
    ]
    scalars += draw.pick([], [], [], ["y[i - 1]"], ["y[i + 1]"], ["total"], ["last"], ["y[0]"])
    rows = ["M[i]", "M[i + 1]", "(M[2] * x[i])", "x[i : i + 3]", "Y[i]", "M[(7 * i) % 48]"]

    def statement():
        scalar, row = draw.expression(scalars, draw.pick(1, 2)), draw.expression(rows, 1)
        return draw.pick(
            f"y[{draw.pick('i', 'i', 'i', 'i + 1', '-i', 'i // 2')}] = {scalar}",
            f"y[i] {draw.pick('+=', '*=')} {scalar}",
            f"Y[i] = {row}",
            f"Y[i, {draw.pick(0, 2)}] -= {scalar}",
            f"z[3 * i : 3 * i + 3] = {row}",
            f"total {draw.pick('+=', '-=')} {scalar}",
            f"totals = totals + {row}",
            f"bins[{draw.pick('i % 5', 'kinds[i]')}] += {scalar}",
            f"last = {scalar}",
        )

    def branch():
        tests = ["x[i] > 0.2", "M[i, 1] < 0", "i % 3 == 0", "y[i] > x[0]"]
        lines = [f"if {draw.pick(*tests)}:", *_indented(draw.some(2, statement))]
        for head in draw.pick([], ["else:"], [f"elif {draw.pick(*tests)}:", "else:"]):
            lines += [head, *_indented(draw.some(2, statement))]
        return lines

    blocks = draw.some(3, lambda: [statement()], lambda: [statement()], branch)
    lines = [
        "y, Y, z, bins = np.cos(x), M.copy(), np.zeros(144), x[:5].copy()",
        "total, totals, last, kinds = x[0], np.zeros(3), x[1], np.argsort(M[:, 2]) % 5",
        f"for i in range({draw.pick('1, 45', '44, 0, -1', '2, 40')}):",
        *_indented([line for block in blocks for line in block]),
    ]
    return _function(lines, "y", "Y", "z", "bins", "total", "totals", "last")


def nested_iterations(draw):
    atoms = ["x[i]", "x[j]", "U[i + 1, j]", "U[i, j - 1]", "R[i, j]", "(M[i] @ M[j])", "s"]
    atoms += draw.pick([], [], [], ["R[i - 1, j]"], ["R[j, i]"], ["total"])

    def statement():
        target = draw.pick("R[i, j] =", "R[j, i] +=", "total +=", "s +=", "y[j] +=", "y[i] -=")
        return f"{target} {draw.expression(atoms[:6] if target == 's +=' else atoms, 1)}"

    lines = [
        "U, R, y, total = M.reshape(12, 12), np.outer(x[:12], x[12:24]), np.cos(x), x[0]",
        "for i in range(1, 11):",
        "    s = x[i]",
        "    for j in range(1, 12):",
        *_indented(_indented(draw.some(2, statement))),
        f"    {draw.pick('y[i] = s', 'total -= s', 'R[i, 0] = s', 'pass')}",
    ]
    return _function(lines, "R", "y", "total")


def sliding_windows(draw):
    """Some windows are cut short at the end of their array."""
    atoms = [
        "y[i : i + 3]",
        "x[2 * i : 2 * i + 3]",
        "y[i : i + 6 : 2]",
        "x[-i - 4 : -i - 1]",
        "M[i]",
    ]

    def statement():
        window = draw.expression(atoms, 1)
        return draw.pick(
            f"y[i + 1 : i + 4] {draw.pick('=', '+=')} {window}",
            f"y[i] = np.sum({window}) + np.mean(x[3 * i : 3 * i + {draw.pick(2, 9)}])",
            f"y[i] = math.sqrt(i) * np.sin(y[:i] @ x[:i]) + {window}[i % 3]",
            f"y[i : i + 3] = {window} if x[i] > 0 else M[0]",
        )

    return _function(
        ["y = np.cos(x)", "for i in range(15):", *_indented(draw.some(3, statement))], "y"
    )


def like_terms(draw):
    """Terms of one form, of which some are used in other ways, or not at all."""
    scalars = ["x[k]", "x[k + 1]", "M[k, 1]", "x[0]", "(x[k] * (k + 2))", "fixed[k]"]
    rows = ["M[k]", "M[k + 2]", "x[k : k + 3]", "(M[0] * x[k])", "np.cross(M[k], M[k + 1])"]
    term = draw.expression(draw.pick(scalars, rows))
    uses = draw.some(
        3,
        "sum(terms)",
        "np.array(terms)",
        "np.stack(terms[::-2], -1)",
        "sum(a * b for a, b in zip(terms, terms[1:]))",
        "np.array([np.floor(t) for t in roots[:14]] + roots[14:])",
        "sum([(t > 0.5) * x[0] for t in roots[:14]] + roots[14:])",
        "np.array(roots)[14:]",
        "terms[5]",
    )
    lines = [
        "fixed = np.floor(3 * x)",
        f"terms = [{term} for k in range({draw.pick(24, 30)})]",
        "roots = [np.sqrt(x[k] * x[k] * (k >= 14)) for k in range(40)]",
    ]
    return _function(lines, *uses)


def unrolled_steps(draw):
    """A list that grows keeps the loop from being traced as one."""
    start, atoms = draw.pick(
        ("x[0], x[1]", ["x[k]", "M[k, 1]", "x[2]", "x[(k * k) % 48]"]),
        ("M[0], np.zeros(3)", ["M[k]", "M[5]", "x[k : k + 3]", "(M[1] * x[k])"]),
        ("np.outer(x, M[0]), M", ["M", "(M * x[k])"]),
    )
    atoms = [*atoms, "a", "a", "b", "b", "seen[-2]", "(b * (0.02 * k + 0.01))"]
    steps = draw.some(
        3,
        lambda: f"b = {draw.expression(atoms)}",
        lambda: f"a, b = b, {draw.expression(atoms, 1)}",
        lambda: f"y[k] = np.sum({draw.expression(atoms, 1)}) + 0.5 * y[k - 1]",
        lambda: f"total = total + np.sum({draw.expression(atoms, 1)})",
        lambda: f"b = {draw.expression(atoms, 1)} if x[k] > 0 else a",
    )
    lines = [
        f"a, b = {start}",
        "seen, y, total = [a, b], np.cos(x), 0.0",
        f"for k in range({draw.pick(20, 40)}):",
        *_indented([*steps, f"a = np.sin(a + {draw.expression(atoms)})", "seen.append(a)"]),
    ]
    uses = draw.some(2, "a", "np.array(seen)", "np.stack(seen, -1)", "sum(seen)", "seen[-3]")
    return _function(lines, *uses, "b", "y", "total")


def short_loop_of_loops(draw):
    atoms = ["y[i]", "y[i - 1]", "x[i]", "s", *draw.pick([], ["(0.1 * k)"], ["M[i, k % 3]"])]
    lines = [
        "y, s = x.copy(), M[0, 0]",
        f"for k in range({draw.pick(3, 5, 7)}):",
        "    for i in range(1, 48):",
        f"        y[i] = y[i - 1] * 0.3 + {draw.expression(atoms, 1)}",
        f"    {draw.pick('s = np.sin(s + y[7])', 'y = np.tanh(y)', 'y[k] = s', 'pass')}",
    ]
    return _function(lines, "y", "s")


def few_rows(draw):
    atoms = ["(x[:, None] * x)", "(M @ M.T)", "(x - x[:, None])", "np.outer(M[:, 0], x).T"]
    change = draw.pick(
        "A",
        "A.T",
        "A @ np.tanh(A)",
        "(A[:, :, None] * M).sum(2)",
        "(A[:, :, None] * M).reshape(48, 144)",
        "A - A.mean(0)",
        "A / (1 + (A * A).max(1, keepdims=True))",
        "np.cumsum(A, 1)",
    )
    reads = draw.some(2, "B[rows]", "B[:, rows]", "B[rows.reshape(2, 1)]", "B[[40, 3]]", "B[-rows]")
    lines = [f"A = {draw.expression(atoms)}", f"B = {change}", "rows = np.argsort(x)[:2]"]
    return _function(lines, *reads)


def constant_indices(draw):
    steps = draw.some(
        4,
        "A = A[np.arange(len(A))[::-1]]",
        "A = np.delete(A, 0, axis=1)",
        "A = np.delete(A, 2, axis=0)",
        "A = A.T",
        "A = A.reshape(A.shape[::-1])",
        "A = A[np.ix_(np.arange(len(A)), np.arange(A.shape[1])[::-1])]",
        "A[[2, 1, 0]] = np.sin(A[:3])",
        "A[:, [0, 2]] = A[:, [1, 1]] * x[0]",
        "A[[1, 1, 1], [0, 1, 2]] = x[:3]",
        "A[[0, 1], [0, 1]] = x[[-1, -3]]",
        "np.add.at(A, ([[0], [2]], [1, 2]), M[:2, :2])",
        "np.add.at(A, [1, 1], A[:2] * 0.5)",
    )
    reads = draw.some(3, "A[-1, 1] * A[0, 2]", "A[[0, 2], 1:]", "A[[[0, 1], [2, 3]], 1]", "A")
    lines = [f"A = {draw.expression(['M.reshape(12, 12)', 'np.outer(x[:12], x[-12:])'], 1)}"]
    return _function([*lines, *steps], *reads, "A[np.arange(0, 6, 2)]")


def extremes(draw):
    """Rounding makes ties."""
    scores = draw.pick(
        "np.sum(d**2, 2)",
        "np.sqrt(np.einsum('ijk,ijk->ij', d, d))",
        "np.tanh(np.einsum('ijk,jk->ij', d, Q)).T",
        "np.sin(d * Q).transpose(2, 0, 1)",
        "np.sum(d @ M[:3] * d, 2)",
        lambda: draw.expression(["(P @ Q.T)", "d[:, :, 0]", "P[:, :1]", "Q[:, 1]"]) + " + d.sum(2)",
    )
    axis = draw.pick(-1, -2, None, (-2, -1))
    uses = draw.some(
        2,
        f"S.min({axis}) ** 2",
        f"np.sin(S.max({axis}, keepdims=True))",
        f"np.ptp(S, {axis})",
        "S.min(-1).max() + S.min(-2).sum()",
    )
    lines = [
        f"R = {draw.pick('M', 'M + (np.round(M) - M) * (x[:, None] > 0)')}",
        "P = np.concatenate([R, R * x[:, None], np.sin(R)])",
        "Q = np.concatenate([R[::-1] + 0.5, np.cos(R), R[::-1] + 0.5])",
        "d = P[:, None] - Q",
        f"S = np.sin(0.1 * ({scores}))",
    ]
    return _function(lines, *uses)


def series(draw):
    """Some coefficients are read by several iterations."""
    coefficient = draw.pick("x[i]", "x[40 - i]", "x[(5 * i) % 48]", "x[i // 2]", "x[i] * x[0]")
    rest = draw.pick("r * t", f"{draw.expression(['r', 't'], 1)} * r / 3")
    lines = [
        f"t = np.sin({draw.pick('M', 'M[:, 0]')})",
        "r = 0 * t",
        f"for i in range({draw.pick('20', '30, 0, -1')}):",
        f"    r = {coefficient} + {rest}",
    ]
    return _function(lines, "r")


def guarded_products(draw):
    factors = [
        "(x > 0)",
        "np.where(x > 0, 2.0, -0.5)",
        "np.where(x > 0, 2.0, 0.0)",
        "np.where(x > 0, 2.0, np.inf)",
        "np.where(x > 0, 1.0, M[:, 0])",
        "np.argsort(x)",
        "np.concatenate([x[:24] > 0, np.arange(24.0)])",
    ]
    steps = draw.some(3, lambda: f"y = np.sin(y) {draw.pick('*', '*', '/')} {draw.pick(*factors)}")
    lines = ["y = x * M[:, 1]", *steps, f"y = {draw.pick('y', '(M[:, 2:] > x) @ y')}"]
    return _function(lines, "np.where(x > 0, y, 0)")


def small_arrays(draw):
    vectors = ["u", "v", "M[i]", "(A @ u)", "(v @ A)", "np.cross(u, v)", "A.sum(0)", "u[::-1]"]
    vectors += ["(u * s)", "np.diag(A)", "np.array([s, u[0], 1.0])", "(v / (1 + np.abs(u).max()))"]

    def statement():
        vector = draw.expression(vectors, 1)
        return draw.pick(
            [f"u = {vector}"],
            [f"v = np.tanh({vector})"],
            [f"A = np.sin(A.T + np.outer(u, {vector}))"],
            [f"A[1, :2] = {vector}[1:]"],
            [f"s = np.sin(u @ {vector})"],
            [f"u[i % 3] = np.prod({vector})"],
            [f"Y[i] = {vector}"],
            ["if x[i] > s:", f"    v = np.sin({vector})"],
            [f"for j in range({draw.pick(9, 'i % 3')}):", f"    u = np.sin(0.5 * u + {vector})"],
        )

    body = [line for lines in draw.some(3, statement) for line in lines]
    head = draw.pick(["for i in range(20):"], ["while i < 20 and s < 9:", "    i += 1"])
    lines = [
        "u, v, A, s, i, Y = M[0] * 1, x[:3] * 1, M[1:4] * 1, x[5], 0, np.zeros((48, 3))",
        *head,
        *_indented([*body, "u = 0.5 * u + 0.1 * v * u[0] - 0.2 * M[1]"]),
    ]
    return _function(lines, "u", "v", "A", "s", "Y")


def swept_columns(draw):
    atoms = ["A[..., k - 1]", "B[..., k]", "B[..., k + 1]", "C[..., k]", "C[..., 0]", "x[k]"]
    atoms += draw.pick([], [], ["A[0, 0, k]"], ["A.mean(-1)"])

    def statement():
        target = draw.pick("A[..., k]", "B[..., k]", "B[:, :, k - 1]", "A[::-1, :, k]")
        return f"{target} {draw.pick('=', '+=')} {draw.expression(atoms, 1)}"

    lines = [
        "C = np.sin(M.T[:, :, None] * x[:12])",
        f"A, B = {draw.pick('np.zeros_like(C)', 'C.copy()')}, np.cos(C)",
        f"for k in range({draw.pick('1, 11', '10, 0, -1')}):",
        *_indented([*draw.some(2, statement), "A[..., k] += A[..., k - 1] * C[..., k]"]),
    ]
    return _function(lines, "A[:, :5]", "B[1, ::9]")


def long_simulation(draw):
    atoms = ["u", "v", "np.roll(u, 1)", "M[:, 0]", "(u * x[i % 48])", "(v * s)"]

    def statement():
        value = draw.expression(atoms, 1)
        return draw.pick(
            [f"v = 0.9 * v + 0.1 * {value}"],
            [f"u[1:-1] += 0.02 * {value}[2:]"],
            [f"s = 0.5 * s + np.mean({value}) * 0.1"],
            [f"y[i % 48] += 0.1 * np.mean({value})"],
            ["if x[i % 48] > 0:", f"    v = 0.9 * v + 0.1 * {value}"],
            [f"for j in range({draw.pick(9, 'i % 3')}):", f"    v = 0.9 * v + 0.05 * {value}"],
        )

    head = draw.pick(
        ["for i in range(61):"],
        ["for i in range(70, 0, -1):"],
        [f"for i in range(int(np.sum(x > {draw.pick(-9, 0, 1, 9)}))):"],
        [f"while i < 50 and i < {draw.pick(3, 40, 90)} * abs(x[0]):", "    i += 1"],
    )
    body = [line for lines in draw.some(2, statement) for line in lines]
    lines = [
        "u, v, s, y, i = x.copy(), M[:, 1] * 1, x[0], np.zeros(48), 0",
        *head,
        *_indented([*body, "u = u + 0.05 * np.sin(u * v)"]),
    ]
    return _function(lines, "u", "v", "s", "y")


# By the name of the pass that they set off.
PROGRAMS = {
    "counter folding": [sliding_windows],
    "loop vectorisation": [independent_iterations, nested_iterations],
    "packing": [like_terms],
    "loop rerolling": [unrolled_steps, short_loop_of_loops],
    "early gathering": [few_rows],
    "index folding": [constant_indices],
    "marker erasure": [independent_iterations],
    "extremum scattering": [extremes],
    "sum sinking": [series],
    "guard elimination": [guarded_products],
    "scalar replacement": [small_arrays],
    "array layout": [swept_columns],
    "checkpointing": [long_simulation],
}
