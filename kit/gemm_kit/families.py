"""Working a thing out once for all the sizes of a layer."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable
from typing import Any, Concatenate, ParamSpec, TypeVar

from gemm import Spec

Others = ParamSpec("Others")
Answer = TypeVar("Answer")

_MOST_ANSWERS = 4096


def by_family(
    function: Callable[Concatenate[Spec, Others], Answer],
) -> Callable[Concatenate[Spec, Others], Answer]:
    """Keep one answer for each `Spec.family`. It may depend on M and N only by their alignment."""
    answers: dict[Hashable, Answer] = {}

    @functools.wraps(function)
    def cached(spec: Spec, /, *arguments: Any, **keywords: Any) -> Answer:
        key = (spec.family, *arguments, *keywords.items())
        if (answer := answers.get(key)) is None:
            if len(answers) >= _MOST_ANSWERS:
                answers.clear()
            answer = answers[key] = function(spec, *arguments, **keywords)
        return answer

    return cached
