"""Racing backends against each other, and tuning one: `gemm bench` and `gemm tune`.

A `Case` is a product to time. An `Entrant` builds a backend's plans for it, and a `Rotation` holds its data.
`race` times recordings in turn, and `heat` races plans and collects their outputs for `checking`. `benchmark`
and `tournament` do that for each case of `gemm bench` and `gemm tune`.
"""
