"""Branches and exits, the register budget, and instructions that only affect timing."""

from __future__ import annotations

from gemm_emulator.clocks import TICK
from gemm_emulator.decoder import Form, instruction
from gemm_emulator.errors import Hazard, UnsupportedPtx
from gemm_emulator.instructions.convergence import WHOLE_WARPGROUP
from gemm_emulator.lanes import lanes_where
from gemm_emulator.program import EXIT, Action, Gate, Step
from gemm_emulator.scalars import B32, B64, PRED
from gemm_emulator.warpgroup import Warpgroup


@instruction("bra")
def _branch(form: Form) -> Step:
    form.flag("uni")
    return Step(target=form.label(form.expect(1)[0]))


@instruction("brx.idx")
def _branch_by_index(form: Form) -> list[Step]:
    form.flag("uni")
    selector, table = form.expect(2)
    index, chosen = form.source(selector, B32), form.scratch(PRED)

    def choose(case: int) -> Action:
        return lambda group, lanes: group.write(
            chosen, lanes, lanes_where(group.defined(index, lanes, "a branch") == case)
        )

    def fall_off(group: Warpgroup, lanes: int) -> None:
        raise Hazard("out of bounds", "the index lies outside the branch table")

    steps = []
    for case, target in enumerate(form.branch_table(table)):
        steps += [Step(choose(case)), Step(target=target, guard=chosen)]
    return [*steps, Step(fall_off)]


@instruction("st.param")
def _pass_argument(form: Form) -> Action:
    scalar = form.scalar()
    where, origin = form.expect(2)
    slot = form.argument(where.strip("[]").partition("+")[0], scalar)
    source = form.source(origin, scalar, wider=True)
    return lambda group, lanes: group.copy(slot, lanes, source)


@instruction("call")
def _call(form: Form) -> Action:
    form.flag("uni")
    if form.operands[0] != "__assertfail":
        raise UnsupportedPtx("function calls, printf among them, are not modelled; have the function inlined")
    message = form.argument(form.operands[1].lstrip("("), B64)

    def action(group: Warpgroup, lanes: int) -> None:
        address = group.uniform(message, lanes, "an assertion's message")
        buffer = group.grid.memory.find(address)
        text = bytes(buffer.data[address - buffer.start :]).partition(b"\0")[0]
        raise Hazard("trap", f"an assertion failed: {text.decode(errors='replace')}")

    return action


@instruction("ret", "exit")
def _exit(form: Form) -> Step:
    form.flag("uni")
    return Step(target=EXIT)


@instruction("trap")
def _trap(form: Form) -> Action:
    def action(group: Warpgroup, lanes: int) -> None:
        raise Hazard("trap", "the kernel stopped itself")

    return action


@instruction("nanosleep")
def _sleep(form: Form) -> Step:
    """A sleep may last no time at all."""
    form.scalar("u32")
    return Step()


@instruction("griddepcontrol.wait")
def _wait_for_previous_launch(form: Form) -> Action:
    """That launch has always ended here, but only a warp that waits, or hears from one that has, knows it."""

    def action(group: Warpgroup, lanes: int) -> None:
        group.clocks.now[group.warps(lanes), group.clocks.previous_launch] = TICK

    return action


@instruction("griddepcontrol.launch_dependents")
def _let_next_launch_start(form: Form) -> Step:
    """It promises the next launch nothing, so it may come anywhere."""
    return Step()


@instruction("setmaxnreg")
def _set_register_limit(form: Form) -> list[Step]:
    form.need("inc", "dec")
    for qualifier in ("sync", "aligned", "u32"):
        form.need(qualifier)
    limit = form.integer(form.expect(1)[0])
    if limit % 8 or not 24 <= limit <= 256:
        raise UnsupportedPtx(f"the count must be a multiple of 8 from 24 to 256, not {limit}")

    def ready(group: Warpgroup, lanes: int) -> int:
        return lanes if limit - group.register_limit <= group.block.spare_registers else 0

    def explain(group: Warpgroup, lanes: int) -> str:
        held = " + ".join(str(other.register_limit) for other in group.block.groups)
        budget = group.grid.registers_at_entry * len(group.block.groups)
        return f"{limit} registers a thread, when the block's warpgroups hold {held} of {budget}"

    def action(group: Warpgroup, lanes: int) -> None:
        group.block.spare_registers -= limit - group.register_limit
        group.register_limit = limit

    return [Step(gate=WHOLE_WARPGROUP), Step(action, Gate(ready, explain, "registers"))]
