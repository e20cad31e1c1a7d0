"""A compute-bound kernel whose length the benchmarks can choose."""

from arax_server.registry import Kernel, Operand, Step, step_over

churn = Kernel("churn(x: update float32[n], rounds: int32)", "Iterates x = x * x / 2 + 1 / 4")


@churn.source("churn.cl", "churn.cu")
def plan_churn(x: Operand, rounds: Operand) -> list[Step]:
    return [step_over("churn", x.size, x, rounds, x.size)]
