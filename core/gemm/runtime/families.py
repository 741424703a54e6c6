"""A layer's calls differ only in their number of rows, so each problem is made from an earlier one."""

from __future__ import annotations

import math
from collections.abc import Hashable

from gemm.layout import alignment_of
from gemm.operands import ALL_ROLES, Operand
from gemm.runtime.call import Options
from gemm.runtime.dispatch import CACHED_PLANS
from gemm.runtime.problem import Problem, folded_problem
from gemm.spec import Spec, with_rows

#: One member of each family, by all of its call but the shape of A's rows.
_members: dict[Hashable, Spec] = {}


def layer_problem(given: dict[str, Operand], options: Options) -> Problem:
    """As `folded_problem`, and quicker for a dense A that is the only operand to run along M."""
    a, others = given["a"], [(name, x.dtype, x.layout, x.packing) for name, x in given.items() if name != "a"]
    lines = a.layout.shape[:-1]
    if (m := math.prod(lines)) < 2 or a.packing or not a.layout.is_dense or len(given["b"].layout.shape) != 2:
        return folded_problem(given, options)
    key = (a.dtype, a.layout.columns, a.layout.alignment, alignment_of(m), options, *others)
    if member := _members.get(key):
        return Problem(with_rows(member, m), (*lines, member.d.layout.columns))

    problem = folded_problem(given, options)
    is_plain = not (problem.transposed or problem.is_empty or problem.spec.batch)
    if is_plain and not any(ALL_ROLES[name].spans("m") for name, *_ in others):
        if len(_members) >= CACHED_PLANS:
            _members.clear()
        _members[key] = problem.spec
    return problem
